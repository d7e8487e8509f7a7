package main

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"time"

	"go.uber.org/multierr"
)

const (
	scanLimit = 30 * time.Second
	goOn      = "pass --refuse-in-use=false to go on"
)

// users is the outcome of one scan.
type users struct {
	found []user
	blind error // why there may be more
	// refused has what the mount tables show, and none of the operator's commands is expected to change.
	refused error
}

func (u users) mayRemain() bool { return len(u.found) > 0 || u.blind != nil }

// refuseUsers gives processes that were told to end a moment to do so.
func (r *reset) refuseUsers(ctx context.Context) error {
	for deadline := time.Now().Add(r.retryBusy); ; time.Sleep(100 * time.Millisecond) {
		last := !time.Now().Before(deadline)
		if r.scanForUsers(ctx); !r.users.mayRemain() || r.users.refused != nil {
			return r.users.refused
		} else if last || ctx.Err() != nil {
			inUse := refuse("", "processes still use what is to be reset, or cannot be ruled out", "end them, as with --before-unmount, or "+goOn)
			return multierr.Combine(append(r.users.problems(), inUse)...)
		}
	}
}

// scanForUsers leaves a scan behind that takes too long, so the two share nothing.
func (r *reset) scanForUsers(ctx context.Context) {
	r.screen.status("looking for processes that use it")
	ctx, cancel := context.WithTimeout(ctx, scanLimit)
	defer cancel()
	s, ours := r.settings, "/proc/self"
	s.targets = slices.Clone(s.targets)
	if r.namespace != "" {
		ours = thisThread()
	}
	var err error
	if r.users, err = lookFrom(ctx, false, "/proc", func() users { return findUsers(ctx, ours, s) }); err != nil {
		r.users.blind = errors.New("the time ran out")
	}
}

// podVolume matches the mount point of a volume, and gives the kubelet's root directory.
var podVolume = regexp.MustCompile(`^(.*?)/(?:pods/[^/]+/volume(?:s|-subpaths|Devices)|plugins/kubernetes\.io)/`)

// refuseOtherKubelets keeps a profile from calling a node clean whose kubelet has another root directory.
func (s *scope) refuseOtherKubelets(kept []string) (refused error) {
	named := map[string]bool{}
	for _, m := range s.ours.mounts {
		match := podVolume.FindStringSubmatch(m.point)
		holds := func(dir string) bool { return within(m.point, dir) }
		if match == nil || named[match[1]] || s.mountPoint(m) != "" || slices.ContainsFunc(kept, holds) {
			continue
		}
		named[match[1]] = true
		refused = multierr.Append(refused, refuse(match[1], "pod volumes are mounted there, outside all that is reset",
			"pass --empty with this path to reset it too, or --keep to leave it"))
	}
	return refused
}

// refuseOwnPod is for a pod without hostPID, which cannot see the kubelet or the other containers. Its
// /etc/hosts is bound from the kubelet's directory. That of a node which is itself a container is not.
func (s *scope) refuseOwnPod(own *table) error {
	for _, m := range own.mounts {
		if name := s.spell(m.shows); strings.Contains(name, "/pods/") && s.mountPoint(m) == "" && !podVolume.MatchString(m.point) && !firstProcessHas(m.shows) {
			return refuse(name, "nodereset runs in a pod of this node, and cannot see the processes outside it", "give the pod hostPID, or "+goOn)
		}
	}
	return nil
}

// firstProcessHas reports whether PID 1 is the node's, as with hostPID: it is outside our container,
// and can reach a file of the kubelet's, which a pod's pause process cannot.
func firstProcessHas(file place) bool {
	first, err := readTable("/proc/1", "/")
	return err == nil && readlink("/proc/1/ns/mnt") != readlink("/proc/self/ns/mnt") &&
		slices.ContainsFunc(first.mounts, func(m *mounted) bool { return file.within(m.shows) })
}
