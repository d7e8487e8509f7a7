package main

import (
	"errors"
	"regexp"
	"strings"

	"github.com/teardown/teardown/mount"
)

// advise prefers the library's hint, since only the library has seen the cause.
func advise(step string, err error) string {
	failure := new(mount.Error)
	switch {
	case errors.As(err, &failure) && failure.Hint != "":
		return printable(inTermsOfFlags(failure.Hint))
	case step == "before-unmount" || step == "before-delete":
		return "mend the command, or pass it as --try-" + step
	case errors.Is(err, mount.ErrMountsRemain):
		return "stop what mounts it, such as the kubelet, with --before-unmount"
	}
	return ""
}

// flagWords has whole phrases first, for the options that no flag stands for one to one.
var flagWords = strings.NewReplacer(
	"pass AllowNetwork to delete files there", "network mounts are never emptied: unmount it, or leave it out with --keep",
	"pass FollowRoot", "give it to --empty",
	"pass KeepDir", "give it to --empty",
	"pass EmptyMountedRoot", "give it to --empty",
	"use Teardown", "run again",
	"use InNamespace", "pass --mount-namespace",
	", or check that the mounter unmounts in this namespace", "",
	"call again", "run again",
	"turn on fs.may_detach_mounts", "pass --may-detach-mounts",
	", or StrictIsolation to leave it", "",

	"IgnoreDependentMounts", "--refuse-in-use=false",
	"Detach", "--detach",
	"Force", "--force",
	"Unlock", "--unlock",
	"Keep", "--keep",
	"RetryBusy", "--retry-busy",
	"SafeRemoveAll", "--remove",
)

// quotedOrNot splits a hint into its quoted paths and the words between them.
var quotedOrNot = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|[^"]+`)

func inTermsOfFlags(hint string) string {
	return quotedOrNot.ReplaceAllStringFunc(hint, func(part string) string {
		if part[0] == '"' {
			return part
		}
		return flagWords.Replace(part)
	})
}
