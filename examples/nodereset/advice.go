package main

import (
	"errors"
	"strconv"
	"strings"

	"github.com/teardown/teardown/mount"
)

// advise prefers the library's advice, since only the library has seen the cause.
func advise(step string, err error) string {
	switch ways := waysOn(failure(err)); {
	case len(ways) > 0:
		return printable(strings.Join(ways, ", or "))
	case step == "before-unmount" || step == "before-delete":
		return "mend the command, or pass it as --try-" + step
	case errors.Is(err, mount.ErrMountsRemain):
		return "stop what mounts it, such as the kubelet, with --before-unmount"
	}
	return ""
}

// flagAdvice says what the operator does for each of the library's remedies. No flag stands for the others.
var flagAdvice = map[string]string{
	"AllowNetwork":          "network mounts are never emptied: unmount it, or leave it out with --keep",
	"Detach":                "pass --detach",
	"EmptyMountedRoot":      "give it to --empty if it is a disk or bind that is to stay mounted and be emptied",
	"EnsureMayDetachMounts": "pass --may-detach-mounts",
	"FollowRoot":            "give it to --empty to work on its target",
	"Force(Never)":          "do without --force",
	"IgnoreDependentMounts": "pass --refuse-in-use=false to delete it anyway",
	"InNamespace":           "pass --mount-namespace for another namespace",
	"KeepDir":               "give it to --empty to delete the rest",
	"SafeRemoveAll":         "remove the link alone with --remove",
	"Teardown":              "run again",
	"Unlock":                "pass --unlock",
}

// waysOn returns what the operator can do by hand, and then with flags.
func waysOn(failure *mount.Error) (ways []string) {
	if plain := failure; errors.As(mount.ForOperator(failure), &plain) && plain.Hint != "" {
		ways = append(ways, plain.Hint)
	}
	for _, remedy := range failure.Remedies {
		switch {
		case remedy == "Keep" && failure.KeepPath == failure.Path:
			ways = append(ways, "pass --keep with this path to go on")
		case remedy == "Keep":
			ways = append(ways, "pass --keep with "+strconv.Quote(failure.KeepPath)+" to go on")
		case flagAdvice[remedy] != "":
			ways = append(ways, flagAdvice[remedy])
		}
	}
	return ways
}
