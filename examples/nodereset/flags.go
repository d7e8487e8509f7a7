package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"
)

type settings struct {
	given    []target // by the flags and the profiles
	named    []string // the paths that the operator has given to --empty and --remove
	keep     []string
	profiles []string

	guards, beforeUnmount, beforeDelete       []command
	commandTimeout, delay, retryBusy, timeout time.Duration

	detach, force, unlock, mayDetachMounts bool
	refuseInUse                            bool
	namespace                              string
	dryRun, yes, json                      bool
}

func (s *settings) flagSet() *flag.FlagSet {
	flags := flag.NewFlagSet("nodereset", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.Func("profile", "", s.addProfile)
	for _, a := range []action{empty, remove, removeIfEmpty} {
		flags.Func(string(a), "", pathFlag(func(p string) {
			if s.given = append(s.given, target{Path: p, Action: a}); a != removeIfEmpty {
				s.named = append(s.named, p)
			}
		}))
	}
	flags.Func("keep", "", pathFlag(func(p string) { s.keep = append(s.keep, p) }))
	flags.Func("mount-namespace", "", pathFlag(func(p string) { s.namespace = p }))

	flags.Func("require", "", commandFlag(&s.guards, true))
	for name, list := range map[string]*[]command{"before-unmount": &s.beforeUnmount, "before-delete": &s.beforeDelete} {
		flags.Func(name, "", commandFlag(list, true))
		flags.Func("try-"+name, "", commandFlag(list, false))
	}
	for name, d := range map[string]*time.Duration{
		"command-timeout": &s.commandTimeout, "delay": &s.delay, "retry-busy": &s.retryBusy, "timeout": &s.timeout,
	} {
		flags.Func(name, "", durationFlag(d))
	}
	for name, b := range map[string]*bool{
		"detach": &s.detach, "force": &s.force, "unlock": &s.unlock, "may-detach-mounts": &s.mayDetachMounts,
		"refuse-in-use": &s.refuseInUse, "dry-run": &s.dryRun, "yes": &s.yes, "json": &s.json,
	} {
		flags.BoolVar(b, name, *b, "")
	}
	return flags
}

// singleDash finds where package flag names a flag, which it does with one dash.
var singleDash = regexp.MustCompile(`(: | for flag | for )-([a-z])`)

func parseFlags(args []string) (settings, error) {
	s := settings{commandTimeout: 2 * time.Minute, retryBusy: 2 * time.Second, refuseInUse: true}
	flags := s.flagSet()
	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		return s, err
	case err != nil:
		return s, errors.New(singleDash.ReplaceAllString(err.Error(), "$1--$2"))
	case flags.NArg() > 0:
		return s, fmt.Errorf("unexpected argument %q: each path and each quoted command needs its own flag", flags.Arg(0))
	case len(s.given) == 0:
		return s, errors.New("nothing to reset: pass --profile, --empty, --remove or --remove-if-empty")
	case s.commandTimeout == 0:
		return s, errors.New("--command-timeout must be more than 0")
	case s.timeout > 0 && s.delay >= s.timeout:
		return s, errors.New("--timeout includes the delay, so it must be longer than --delay")
	}
	return s, nil
}

func (s *settings) addProfile(name string) error {
	p, known := profiles[name]
	if !known {
		return errors.New("the profiles are kubeadm and k0s")
	}
	if !slices.Contains(s.profiles, name) {
		s.given, s.profiles = append(s.given, p.targets...), append(s.profiles, name)
	}
	return nil
}

func pathFlag(add func(string)) func(string) error {
	return func(p string) error {
		switch {
		case !path.IsAbs(p):
			return errors.New("the path must be absolute")
		case slices.Contains(strings.Split(p, "/"), ".."):
			return errors.New(`the path must not contain ".."`)
		case path.Clean(p) == "/":
			return errors.New("the path must not be /")
		}
		add(path.Clean(p))
		return nil
	}
}

func commandFlag(list *[]command, fatal bool) func(string) error {
	return func(script string) error {
		// An empty guard, as from an unset variable, would always pass.
		if strings.TrimSpace(script) == "" || strings.HasPrefix(script, "--") {
			return errors.New("the command is missing")
		}
		*list = append(*list, command{script, fatal})
		return nil
	}
}

func durationFlag(d *time.Duration) func(string) error {
	return func(text string) (err error) {
		if *d, err = time.ParseDuration(text); err != nil || *d < 0 {
			return errors.New("want a time with its unit, such as 90s or 5m")
		}
		return nil
	}
}
