package survey

import (
	"strings"
	"testing"
)

func TestOwnerComesFromTheCgroup(t *testing.T) {
	inPod := Holder{Pod: "11-22", Container: "0123456789ab"}
	id, outer := strings.Repeat("0123456789abcdef", 4), strings.Repeat("f", 64)
	for cgroups, want := range map[string]Holder{
		"0::/kubepods/burstable/pod11-22/ID":                     inPod,
		"0::/kubepods/pod11-22/crio-ID":                          inPod,
		"12:rdma:/\n11:memory:/kubepods/pod11-22/ID\n0::/":       inPod,
		"0::/../../pod11-22/ID":                                  inPod,
		"4:cpu:/docker/" + outer + "/kubepods/pod11-22/ID\n0::/": inPod,
		"0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod11_22.slice/cri-containerd-ID.scope": inPod,
		"3:pids:/kubepods.slice/kubepods-pod11_22.slice/docker-ID.scope\n0::/system.slice/containerd.service":     inPod,
		"0::/system.slice/containerd.service/kubepods-burstable-pod11_22.slice:cri-containerd:ID":                 inPod,
		"0::/system.slice/docker-ID.scope":           {Container: "0123456789ab"},
		"0::/system.slice/kubelet.service":           {Service: "kubelet.service"},
		"0::/docker/ID/system.slice/kubelet.service": {Service: "kubelet.service"},
		"0::/user.slice/podman.slice/a.scope":        {},
		"0::/":                                       {},
		"":                                           {},
	} {
		if got := ownerOf(strings.ReplaceAll(cgroups, "ID", id)); got != want {
			t.Errorf("%q: got %+v, want %+v", cgroups, got, want)
		}
	}
}
