package mounttest_test

import (
	_ "embed"
	"slices"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/mount/mounttest"
)

//go:embed testdata/node.mountinfo
var captured string

func parse(t *testing.T, text string) []mount.Mount {
	t.Helper()
	fake, err := mounttest.Parse(strings.NewReader(text))
	h.Must(t, err)
	mounts, err := fake.List(t.Context(), mount.Query{})
	h.Must(t, err)
	return mounts
}

func TestCaptureReadsTheSameHoweverItWasSaved(t *testing.T) {
	want := parse(t, captured)
	secret := mount.Mount{ID: 310, ParentID: 25, Path: "/var/lib/kubelet/pods/p1/volumes/my secret", FSType: "tmpfs", Source: "tmpfs", Minor: 61, FSRoot: "/", PeerGroup: 150}
	if len(want) != 7 || want[3] != secret {
		t.Fatalf("got %v", want)
	}
	for name, text := range map[string]string{
		"CRLF":        strings.ReplaceAll(captured, "\n", "\r\n"),
		"CR":          strings.ReplaceAll(captured, "\n", "\r"),
		"BOM":         "\ufeff" + captured,
		"blank lines": "\n" + strings.ReplaceAll(captured, "\n", "\n \t\r\n"),
		"indented":    strings.ReplaceAll(captured, "\n", " \n\t"),
		"unfinished":  strings.TrimSpace(captured),
		"UTF-16":      "\xff\xfe" + strings.Join(strings.Split(captured, ""), "\x00") + "\x00",
	} {
		if got := parse(t, text); !slices.Equal(got, want) {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestDamagedLineIsNumberedAndNotQuoted(t *testing.T) {
	for _, damage := range [][2]string{
		{"311 25", "x 25"}, {"311 25", "310 25"}, {"311 25", "311 x 25"}, {"0:62", "062"}, {"shared:151", "shared:"},
		{"151 - cifs", "151 cifs"}, {" //files/share rw,pass=hunter2", ""}, {"/ /var/lib/kubelet/pods/p1/volumes/share", "/ share"},
		{"hunter2\n", "hunter2 "},
	} {
		_, err := mounttest.Parse(strings.NewReader("\n" + strings.Replace(captured, damage[0], damage[1], 1)))
		if err == nil || !strings.Contains(err.Error(), "line 6:") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: got %v", damage, err)
		}
	}
	if _, err := mounttest.Parse(strings.NewReader("\n")); err == nil {
		t.Error("an empty capture would pass for a clean host")
	}
}

func TestNFSRootIsThePathOnTheServer(t *testing.T) {
	for entry, want := range map[string]string{
		"nfs4 server:/":             "/",
		"nfs 10.0.0.1:/export/":     "/export",
		"nfs4 [fd00::1]:/export/pv": "/export/pv",
		"nfs4 server:export/a:b":    "/export/a:b",
		`nfs server:/my\040share`:   "/my share",
		"fuse.sshfs server:/home":   "/",
	} {
		if got := parse(t, "30 1 0:50 / /v rw - "+entry+" rw")[0].FSRoot; got != want {
			t.Errorf("%s: got %q, want %q", entry, got, want)
		}
	}
}

func TestCapturedBindOfAnNFSSubdirectoryKeepsItsOriginals(t *testing.T) {
	fake, err := mounttest.Parse(strings.NewReader(`
		25 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
		30 25 0:50 / /out rw shared:2 - nfs4 server:/share rw
		31 30 0:51 / /out/dir/inner rw shared:3 - tmpfs tmpfs rw
		32 25 0:50 / /r/v rw shared:2 - nfs4 server:/share/dir rw
		33 32 0:51 / /r/v/inner rw shared:3 - tmpfs tmpfs rw`))
	h.Must(t, err)
	var events h.Events
	h.Must(t, mount.UnmountTree(t.Context(), "/r", mount.WithMounter(fake), events.Option()))
	events.Want(t, mount.PropagationCut, "/r/v")
	events.Want(t, mount.CopyLeft, "/out/dir/inner")
}

func TestPartOfACaptureCanBeTornDownAndAddedTo(t *testing.T) {
	fake, err := mounttest.Parse(strings.NewReader(strings.SplitN(captured, "\n", 4)[3]))
	h.Must(t, err)
	fake.Mount("/var/lib/kubelet/new", "tmpfs").Mount("/other", "tmpfs")
	h.Must(t, mount.UnmountTree(t.Context(), "/var/lib/kubelet", mount.WithMounter(fake)))
	if left := fake.Paths(); !slices.Equal(left, []string{"/other"}) {
		t.Errorf("left %q", left)
	}
}
