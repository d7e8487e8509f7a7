package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A use is one way in which a process depends on what is reset.
type use struct {
	name string // the path under a target
	how  string
}

const (
	asDirectory  = "working directory"
	asBind       = "mounted in its namespace"
	asOwnMount   = "a mount that only its namespace has"
	asBlockedRun = "an earlier run that is still blocked in the kernel, perhaps unmounting a dead disk"
)

// A user is a process, with one of its uses.
type user struct {
	use
	pid       int
	command   string
	owner     string // its container, pod or service
	namespace string // its mount namespace, unless that is the one being reset
}

const (
	shownUsers   = 20
	confinedNote = "processes outside this PID namespace cannot be seen; a pod needs hostPID"
)

// groups puts the processes of a container together, and the host's own first.
func (u users) groups() [][]user {
	var own, contained [][]user
	index := map[string]int{}
	for _, each := range u.found {
		if each.namespace == "" || each.command == "kubelet" {
			own = append(own, []user{each})
		} else if i, known := index[each.namespace]; known {
			contained[i] = append(contained[i], each)
		} else {
			index[each.namespace], contained = len(contained), append(contained, []user{each})
		}
	}
	return append(own, contained...)
}

func (u users) problems() (each []error) {
	groups := u.groups()
	for _, group := range groups[:min(len(groups), shownUsers)] {
		each = append(each, refuse(group[0].name, describeUsers(group), ""))
	}
	if len(groups) > shownUsers {
		each = append(each, refusal("it is also in use by "+count(len(slices.Concat(groups[shownUsers:]...)), "more process", "more processes")))
	}
	if u.blind != nil {
		each = append(each, refusal("not every process that uses it may have been found: "+u.blind.Error()))
	}
	return each
}

func describeUsers(group []user) string {
	first := group[0]
	who := fmt.Sprintf("PID %d (%s)", first.pid, quote(first.command))
	if first.how == asBlockedRun {
		return who + " is " + first.how
	}
	if len(group) > 1 {
		who += fmt.Sprint(" and ", len(group)-1, " more")
	}
	if first.owner != "" {
		who += " in " + printable(first.owner)
	}
	text := "in use by " + who + ": " + first.how
	if first.how == asOwnMount || first.command == "kubelet" && first.namespace != "" {
		text += fmt.Sprintf(". It has a mount namespace of its own: stop it, or work there with --mount-namespace /proc/%d/ns/mnt", first.pid)
	}
	return text
}

// A cgroup is named as in /kubepods/burstable/podUID/ID, or by systemd as in
// /kubepods.slice/kubepods-podUID.slice/cri-containerd-ID.scope. From another cgroup
// namespace it begins with "/..". The innermost match counts.
var (
	containerCgroup = regexp.MustCompile(`.*[/:-]([0-9a-f]{12})[0-9a-f]{52}\b`)
	podCgroup       = regexp.MustCompile(`(?:kubepods|/\.\.)(?:.*[/-]|/)pod([\w-]+)(?:\.slice|/)`)
	serviceCgroup   = regexp.MustCompile(`(?m)/([^/\n]+\.service)$`)
)

// owner takes the text of /proc/PID/cgroup, of either version.
func owner(cgroups string) string {
	var names []string
	if match := containerCgroup.FindStringSubmatch(cgroups); match != nil {
		names = append(names, "container "+match[1])
	}
	if match := podCgroup.FindStringSubmatch(cgroups); match != nil {
		names = append(names, "pod "+strings.ReplaceAll(match[1], "_", "-"))
	} else if match := serviceCgroup.FindStringSubmatch(cgroups); match != nil {
		return match[1]
	}
	return strings.Join(names, " of ")
}
