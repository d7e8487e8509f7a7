package host

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	orderEnv = "TEARDOWN_HOST_ORDER"
	// The child writes why its setup failed to this descriptor, or just closes it.
	reportFD = 3
	advice   = "run as root outside a container, or allow user namespaces " +
		"(sysctl user.max_user_namespaces, kernel.unprivileged_userns_clone, " +
		"kernel.apparmor_restrict_unprivileged_userns; in Docker, --privileged)"
)

// order is what the parent asks of the child.
type order struct {
	Config
	ParentNamespace string
}

// Run calls main on a throwaway host. The program is started again with the same
// arguments, so call Run before doing anything else. That second process gets main's
// error from Run, and the first gets the second's exit code.
func Run(cfg Config, main func() error) (int, error) {
	if Enter() {
		return 0, main()
	}
	self, err := os.Executable()
	if err != nil {
		return 0, unavailable(err.Error())
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	err = Exec(cfg, cmd)
	if exit := new(exec.ExitError); errors.As(err, &exit) {
		return max(exit.ExitCode(), 1), nil
	}
	return 0, err
}

// Exec runs cmd, a program that begins by calling Enter, and waits for it.
func Exec(cfg Config, cmd *exec.Cmd) error {
	if err := prepare(cfg, cmd); err != nil {
		return unavailable(err.Error())
	}
	report, childEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer report.Close()
	cmd.ExtraFiles = []*os.File{childEnd}

	// Pdeathsig fires when the forking thread ends, so keep that thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err = cmd.Start()
	childEnd.Close()
	if err != nil {
		return unavailable("new namespaces: " + err.Error())
	}
	failure, _ := io.ReadAll(report)
	err = cmd.Wait()
	if len(failure) > 0 {
		return unavailable(string(failure))
	}
	return err
}

func unavailable(why string) error {
	return fmt.Errorf("%w: %s; %s", ErrUnavailable, why, advice)
}

func prepare(cfg Config, cmd *exec.Cmd) error {
	namespace, err := os.Readlink("/proc/thread-self/ns/mnt")
	if err != nil {
		return err
	}
	encoded, err := json.Marshal(order{cfg, namespace})
	if err != nil {
		return err
	}
	cmd.Env = append(cmd.Environ(), orderEnv+"="+string(encoded))
	cmd.SysProcAttr = &syscall.SysProcAttr{
		// Without CLONE_NEWCGROUP, errors would name the service or container that runs the tests.
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWCGROUP,
		Pdeathsig:  unix.SIGKILL,
	}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return nil
}

// Enter finishes the host that Exec began, and reports whether the process is
// now on one. If the setup fails, the process exits and Exec returns the cause.
func Enter() bool {
	encoded, ordered := os.LookupEnv(orderEnv)
	if !ordered {
		return false
	}
	report := os.NewFile(reportFD, "report")
	if err := obey(encoded); err != nil {
		fmt.Fprint(report, err)
		os.Exit(1)
	}
	report.Close()
	return true
}

func obey(encoded string) error {
	var o order
	if err := json.Unmarshal([]byte(encoded), &o); err != nil {
		return err
	}
	// A stray variable must never make us pivot the machine itself.
	namespace, err := os.Readlink("/proc/thread-self/ns/mnt")
	if err != nil || namespace == o.ParentNamespace || os.Getpid() != 1 {
		return errors.New("not in fresh namespaces")
	}
	if err := build(o.Config); err != nil {
		return err
	}
	return errors.Join(os.Unsetenv(orderEnv), os.Setenv("TMPDIR", "/tmp"), os.Setenv("HOME", "/root"))
}
