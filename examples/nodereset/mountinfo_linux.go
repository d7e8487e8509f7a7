package main

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// pathEscapes decodes what the kernel escapes in a path.
var pathEscapes = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)

// parseMounts reads the text of a mountinfo file.
func parseMounts(text string) ([]*mounted, error) {
	// Before v0.8, moby fails on a line of 64 KiB. So it gets nothing of what follows " - ", which is
	// not needed and may hold passwords, and only a placeholder for a long path.
	var short strings.Builder
	longPaths := map[string]string{}
	for line := range strings.Lines(text) {
		head, _, _ := strings.Cut(line, " - ")
		for field := range strings.SplitSeq(head, " ") {
			if len(field) > 8<<10 {
				placeholder := fmt.Sprint("\x00", len(longPaths))
				longPaths[placeholder], field = pathEscapes.Replace(field), placeholder
			}
			short.WriteString(field + " ")
		}
		short.WriteString("- type source options\n")
	}
	infos, err := mountinfo.GetMountsFromReader(strings.NewReader(short.String()), nil)
	if err != nil {
		return nil, errors.New("the mount table has a line that cannot be parsed")
	}
	var mounts []*mounted
	for _, info := range infos {
		root := cmp.Or(longPaths[info.Root], info.Root)
		mounts = append(mounts, &mounted{
			id:       strconv.Itoa(info.ID),
			parentID: strconv.Itoa(info.Parent),
			point:    cmp.Or(longPaths[info.Mountpoint], info.Mountpoint),
			shows:    place{fmt.Sprint(info.Major, ":", info.Minor), strings.TrimSuffix(root, "//deleted")},
			isSlave:  strings.Contains(info.Optional, "master:"),
		})
	}
	return mounts, nil
}
