package main

import (
	"strings"
	"testing"

	"github.com/teardown/teardown/mount"
)

func TestManyUsersMakeAShortList(t *testing.T) {
	var users []mount.Holder
	for i := range 300 {
		users = append(users, mount.Holder{
			How: mount.HowMount, Path: "/k", PID: i + 1, Command: "app", Namespace: string(rune('a' + i/3)), Container: "0123", Pod: "11-22",
		})
	}
	users = append(users, mount.Holder{How: mount.HowBoundSocket, Path: "/k/s", PID: 301, Command: "kubelet", Service: "kubelet.service"})
	var got []string
	for _, p := range describeUsers(users) {
		got = append(got, p.Error())
	}
	if len(got) != shownUsers+1 || !strings.Contains(got[0], "(kubelet) in kubelet.service") ||
		!strings.Contains(got[1], "PID 1 (app) and 2 more in container 0123 of pod 11-22") || !strings.Contains(got[shownUsers], "243 more processes") {
		t.Errorf("got %q", got)
	}
}
