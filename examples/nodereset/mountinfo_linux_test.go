package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestMountTableWithLongLines(t *testing.T) {
	for _, n := range []int{1, 40_000} {
		name, escaped := strings.Repeat("a b", n), strings.Repeat(`a\040b`, n)
		mounts, err := parseMounts(fmt.Sprintf("7 3 8:1 /r%s//deleted /p%[1]s rw master:2 - overlay a\\b rw,%[1]s\n", escaped))
		if err != nil || len(mounts) != 1 {
			t.Fatalf("got %d mounts, %v", len(mounts), err)
		}
		if m := mounts[0]; m.id != "7" || m.parentID != "3" || m.point != "/p"+name || m.shows != (place{"8:1", "/r" + name}) || !m.isSlave {
			t.Errorf("got %.200s", fmt.Sprint(*m))
		}
	}
}
