package main

import (
	"strings"
	"testing"
)

func TestOwnerComesFromTheCgroup(t *testing.T) {
	const both = "container 0123456789ab of pod 11-22"
	id, outer := strings.Repeat("0123456789abcdef", 4), strings.Repeat("f", 64)
	for cgroups, want := range map[string]string{
		"0::/kubepods/burstable/pod11-22/ID":                     both,
		"0::/kubepods/pod11-22/crio-ID":                          both,
		"12:rdma:/\n11:memory:/kubepods/pod11-22/ID\n0::/":       both,
		"0::/../../pod11-22/ID":                                  both,
		"4:cpu:/docker/" + outer + "/kubepods/pod11-22/ID\n0::/": both,
		"0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod11_22.slice/cri-containerd-ID.scope": both,
		"3:pids:/kubepods.slice/kubepods-pod11_22.slice/docker-ID.scope\n0::/system.slice/containerd.service":     both,
		"0::/system.slice/containerd.service/kubepods-burstable-pod11_22.slice:cri-containerd:ID":                 both,
		"0::/system.slice/docker-ID.scope":    "container 0123456789ab",
		"0::/system.slice/kubelet.service":    "kubelet.service",
		"0::/user.slice/podman.slice/a.scope": "",
		"0::/":                                "",
	} {
		if got := owner(strings.ReplaceAll(cgroups, "ID", id) + "\n"); got != want {
			t.Errorf("%q: got %q, want %q", cgroups, got, want)
		}
	}
}

func TestManyUsersMakeAShortList(t *testing.T) {
	var u users
	for i := range 300 {
		u.found = append(u.found, user{use: use{"/k", asBind}, pid: i, command: "app", namespace: string(rune('a' + i/3))})
	}
	u.found = append(u.found, user{use: use{"/k/s", "socket"}, pid: 300, command: "kubelet"})
	var got []string
	for _, p := range u.problems() {
		got = append(got, p.Error())
	}
	if len(got) != shownUsers+1 || !strings.Contains(got[0], "kubelet") || !strings.Contains(got[1], "PID 0 (app) and 2 more") ||
		!strings.Contains(got[shownUsers], "243 more processes") {
		t.Errorf("got %q", got)
	}
}
