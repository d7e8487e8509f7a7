package survey

import (
	"regexp"
	"strings"
)

// A cgroup is named as in /kubepods/burstable/podUID/ID, or by systemd as in
// /kubepods.slice/kubepods-podUID.slice/cri-containerd-ID.scope. From another cgroup
// namespace it begins with "/..". The innermost match counts.
var (
	containerCgroup = regexp.MustCompile(`.*[/:-]([0-9a-f]{12})[0-9a-f]{52}\b`)
	podCgroup       = regexp.MustCompile(`(?:kubepods|/\.\.)(?:.*[/-]|/)pod([\w-]+)(?:\.slice|/)`)
	serviceCgroup   = regexp.MustCompile(`(?m)/([^/\n]+\.service)$`)
)

// ownerOf returns a Holder with the pod, container or service that the text of /proc/PID/cgroup names.
func ownerOf(cgroups string) (h Holder) {
	if match := containerCgroup.FindStringSubmatch(cgroups); match != nil {
		h.Container = match[1]
	}
	if match := podCgroup.FindStringSubmatch(cgroups); match != nil {
		h.Pod = strings.ReplaceAll(match[1], "_", "-") // systemd reserves "-" for nesting.
	} else if match := serviceCgroup.FindStringSubmatch(cgroups); match != nil {
		return Holder{Service: match[1]} // If a container is named too, it is the whole node, as in kind.
	}
	return h
}
