package mounttest_test

import (
	"fmt"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
	"github.com/teardown/teardown/mount"
)

func list(t testing.TB, m mount.Mounter) []mount.Mount {
	t.Helper()
	mounts, err := m.List(t.Context(), mount.Query{})
	h.Must(t, err)
	return mounts
}

var escape = strings.NewReplacer(" ", `\040`, "\t", `\011`, "\n", `\012`, `\`, `\134`).Replace

// format writes mounts as the kernel does.
func format(mounts []mount.Mount) string {
	var text strings.Builder
	for _, m := range mounts {
		fmt.Fprintf(&text, "%d %d %d:%d %s %s rw", m.ID, m.ParentID, m.Major, m.Minor, escape(m.FSRoot), escape(m.Path))
		if m.PeerGroup != 0 {
			fmt.Fprint(&text, " shared:", m.PeerGroup)
		}
		if m.Master != 0 {
			fmt.Fprint(&text, " master:", m.Master)
		}
		fmt.Fprintf(&text, " - %s %s rw\n", escape(m.FSType), escape(m.Source))
	}
	return text.String()
}
