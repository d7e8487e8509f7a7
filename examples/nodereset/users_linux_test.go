package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/teardown/teardown/internal/testing/fusetest"
	h "github.com/teardown/teardown/internal/testing/hosttest"
)

const (
	emptyDir = kubelet + "/pods/p/volumes/scratch"
	secret   = kubelet + "/pods/p/volumes/secret"
	subPath  = kubelet + "/pods/p/volume-subpaths/0"
)

func busyNode(t *testing.T) {
	t.Helper()
	kubeadmNode(t)
	h.Build(t, "dir /mnt", "dir /opt", "file "+emptyDir+"/f", "dir "+secret+"/sub", "tmpfs /disk", "dir /disk/sub", "dir /disk/other", "bind /disk/sub "+subPath)
}

// startProcess runs a script and then sleeps, if asked in a mount namespace of its own.
func startProcess(t *testing.T, ownNamespace bool, script string) (pid int, stop func()) {
	t.Helper()
	cmd := h.Sleeper(script)
	if ownNamespace {
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS}
	}
	stop = h.Start(t, cmd)
	return cmd.Process.Pid, stop
}

const slave = "mount --make-rslave /; "

func wantUser(t *testing.T, r report, pid int, parts ...string) {
	t.Helper()
	if len(r.Problems) != 2 || strings.Contains(r.Summary, "clean") {
		t.Fatalf("want one user, and no word of clean:\n%s", r.Summary)
	}
	wantText(t, string(r.Problems[0].Path)+" "+r.Problems[0].Error, append(parts, fmt.Sprint("PID ", pid, " "))...)
	wantText(t, r.Summary, r.Problems[0].Error, anyway)
}

func wantNoUser(t *testing.T, r report) {
	t.Helper()
	if len(r.Warnings) > 0 || !strings.HasPrefix(r.Summary, "The node is clean") {
		t.Errorf("got:\n%s", r.Summary)
	}
}

func TestUsersAreFoundInEveryNamespace(t *testing.T) {
	onHost(t, func(t *testing.T) {
		busyNode(t)
		for script, want := range map[string]string{
			slave + "mount --bind " + emptyDir + " /mnt":                                  emptyDir + " ",
			slave + "mount --bind /var/lib/etcd /mnt":                                     "/var/lib/etcd ",
			slave + "mount --bind /etc/kubernetes/admin.conf /etc/hosts":                  "admin.conf",
			slave + "mount --bind " + subPath + " /mnt":                                   subPath,
			slave + "mount --bind " + secret + "/sub /mnt":                                secret + "/sub",
			slave + "mount --bind /var/lib /mnt; exec 3</mnt/etcd/member":                 "/var/lib/etcd/member ",
			slave + "mount --rbind /var /mnt; cd /mnt/lib/kubelet/pods":                   kubelet + "/pods ",
			slave + "cd " + volume:                                                        volume,
			slave + "mount -t tmpfs own " + emptyDir:                                      "--mount-namespace /proc/",
			slave + "mount --bind " + emptyDir + " /opt; mount --bind /var/lib/etcd /mnt": "/var/lib/etcd ",
			"cd /var/lib/etcd/member":                                                     "working directory",
			"exec 3<" + volume + "/precious":                                              "open file",
		} {
			pid, stop := startProcess(t, strings.HasPrefix(script, slave), script)
			wantUser(t, runJSON(t, 3, "--profile", "kubeadm"), pid, want)
			stop()
		}
		wantUntouched(t)
		wantNoUser(t, runJSON(t, 0, "--profile", "kubeadm"))
	})
}

func TestRunningContainerIsAUserThatACommandMayEnd(t *testing.T) {
	onHost(t, func(t *testing.T) {
		busyNode(t)
		nsPath, stop := h.Container(t, "/rootfs", "", emptyDir+":/data")
		pid, err := strconv.Atoi(strings.Split(nsPath, "/")[2])
		h.Must(t, err)
		wantUser(t, runJSON(t, 3, "--profile", "kubeadm", "--dry-run"), pid, emptyDir)
		runJSON(t, 0, "--profile", "kubeadm", "--dry-run", "--before-unmount", "true")
		runJSON(t, 3, "--profile", "kubeadm", "--before-unmount", "true")
		h.WantFiles(t, emptyDir+"/f")
		stop()
		wantNoUser(t, runJSON(t, 0, "--profile", "kubeadm"))
	})
}

func TestUsersWithoutADescriptorAreFound(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		h.Write(t, "/var/lib/etcd/member/f")
		for cmd, how := range map[*exec.Cmd]string{
			h.Holder.Command(t, "map", "/var/lib/etcd/member"):        "mapped file",
			h.Holder.Command(t, "thread-cwd", "/var/lib/etcd/member"): "working directory",
			h.HeadlessMapper(t, "/var/lib/etcd/member"):               "mapped file",
		} {
			stop := h.Start(t, cmd)
			wantUser(t, runJSON(t, 3, "--profile", "kubeadm"), cmd.Process.Pid, how)
			stop()
		}
	})
}

func TestBystandersAreNoUsers(t *testing.T) {
	for name, layout := range map[string][]string{
		"plain":             nil,
		"on its own disk":   {"tmpfs " + kubelet, "tmpfs /var/lib/etcd"},
		"bound from a disk": {"tmpfs /big", "bind /big/kubelet " + kubelet},
	} {
		t.Run(name, func(t *testing.T) {
			onHost(t, func(t *testing.T) {
				h.Build(t, layout...)
				busyNode(t)
				h.Build(t, "file "+kubelet+"/kept/f", "tmpfs "+kubelet+"/kept/v", "file "+kubelet+"-backup/f", "bind "+emptyDir+" "+kubelet+"/pods/p/volume-subpaths/1")
				for _, script := range []string{
					slave,
					"mount --make-rprivate /",
					slave + "mount --rbind / /mnt",
					slave + "mount --bind /data /data",
					slave + "mount --bind /disk /mnt; mount --bind /disk/other /opt; cd /mnt/sub",
					slave + "mount --rbind /dev /mnt; mount --bind /dev/null /etc/hosts",
					slave + "mount --bind " + kubelet + "/kept /mnt; mount --bind " + kubelet + "/kept/v /opt; cd /opt; exec 3</mnt/f",
					slave + "mount -t tmpfs theirs /var/lib; mkdir -p " + kubelet + "; cd " + kubelet,
				} {
					startProcess(t, true, script)
				}
				startProcess(t, false, "cd "+kubelet+"-backup; exec 3</data/precious 4</dev/null")
				startProcess(t, false, "cd "+kubelet) // the operator's shell
				h.Build(t, "tmpfs "+kubelet+"/pods/p/volumes/old")
				startProcess(t, true, "mount --make-rprivate /")
				h.Must(t, unix.Unmount(kubelet+"/pods/p/volumes/old", 0))
				args := []string{"--profile", "kubeadm", "--keep", kubelet + "/kept"}
				wantNoUser(t, runJSON(t, 0, args...))
				wantNoUser(t, runJSON(t, 0, args...))
			})
		})
	}
}

// The cut that spares /dev/pts leaves a copy of /dev in a service's namespace, until its directory is deleted.
func TestCopiesStrandedByAFailedRunAreNoUsers(t *testing.T) {
	onHost(t, func(t *testing.T) {
		busyNode(t)
		startProcess(t, true, slave)
		startProcess(t, true, "mount --make-rslave /; mount --rbind / /mnt; mount --make-rprivate /mnt")
		runJSON(t, 1, "--profile", "kubeadm", "--before-delete", "false")
		wantNoUser(t, runJSON(t, 0, "--profile", "kubeadm"))
	})
}

func TestNodeInUseIsNeverCalledClean(t *testing.T) {
	onHost(t, func(t *testing.T) {
		busyNode(t)
		pid, stop := startProcess(t, true, slave+"mount --bind "+emptyDir+" /mnt")
		wantRefusal(t, kubeadm, emptyDir, anyway)
		if shown := onTerminal(t, "--profile", "kubeadm", "--retry-busy", "0s").wait(3); strings.Contains(shown, "[y/N]") {
			t.Errorf("it asked a question for nothing:\n%s", shown)
		}
		stdout, _ := runTool(t, 0, "--profile", "kubeadm", "--dry-run", "--before-unmount", "true")
		wantText(t, stdout, "To end before the unmount: "+emptyDir)

		if r := runJSON(t, 0, "--profile", "kubeadm", anyway); strings.Contains(r.Summary, "clean") {
			t.Errorf("got:\n%s", r.Summary)
		}
		wantKubeadmReset(t)
		wantUser(t, runJSON(t, 3, "--profile", "kubeadm", "--before-unmount", "touch /ran"), pid)
		h.Must(t, os.Remove("/ran"))
		stop()
		wantNoUser(t, runJSON(t, 0, kubeadm...))
	})
}

func TestShellInADirectoryThatIsToBeRemovedIsAUser(t *testing.T) {
	onHost(t, func(t *testing.T) {
		k0sNode(t)
		pid, _ := startProcess(t, false, "cd /var/lib/k0s")
		wantUser(t, runJSON(t, 3, "--profile", "k0s"), pid, "working directory")
	})
}

func TestKubeletWithAPrivateNamespaceIsKnownByItsVolumes(t *testing.T) {
	onHost(t, func(t *testing.T) {
		busyNode(t)
		h.Build(t, "link /opt/kubelet /bin/sh")
		cmd := exec.Command("/opt/kubelet", "-ec", "mount --make-rprivate /; mount -t tmpfs own "+emptyDir+"; echo ready; read line")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS}
		_, err := cmd.StdinPipe()
		h.Must(t, err)
		h.Start(t, cmd)
		wantUser(t, runJSON(t, 3, kubeadm...), cmd.Process.Pid, emptyDir, "--mount-namespace")
	})
}

func TestUsersAreJudgedAfterTheCommands(t *testing.T) {
	onHost(t, func(t *testing.T) {
		busyNode(t)
		pid, _ := startProcess(t, true, slave+"mount --bind "+emptyDir+" /mnt")
		stdout, _ := runTool(t, 0, "--profile", "kubeadm", "--yes", "--retry-busy", "1m",
			"--before-unmount", fmt.Sprint("(sleep 0.3; kill ", pid, ") >/dev/null 2>&1 &"))
		plan, summary, _ := strings.Cut(stdout, "The node is clean.")
		if !strings.Contains(plan, "in use by") || summary == "" || strings.Contains(summary, "in use") {
			t.Errorf("got:\n%s", stdout)
		}

		busyNode(t)
		r := runJSON(t, 3, "--profile", "kubeadm", "--before-delete", "cd /var/lib/etcd/member; sleep 600 >/dev/null 2>&1 &")
		if r.Result != refused || r.Unmounted == 0 || r.Problems[0].Step != "in-use" {
			t.Errorf("got %+v", r)
		}
		wantNothingDeleted(t)
	})
}

func TestKubeletIsKnownByItsSocket(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Build(t, "dir /real", "link "+kubelet+" /real", "link /opt/kubelet /bin/sh")
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: kubelet + "/kubelet.sock"})
		h.Must(t, err)
		socket, err := listener.File()
		h.Must(t, err)
		cmd := exec.Command("/opt/kubelet", "-c", "echo ready; read line")
		cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{socket}, &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS}
		_, err = cmd.StdinPipe()
		h.Must(t, err)
		h.Start(t, cmd)
		socket.Close()
		listener.Close()
		namespace := fmt.Sprint("/proc/", cmd.Process.Pid, "/ns/mnt")
		wantUser(t, runJSON(t, 3, "--profile", "kubeadm"), cmd.Process.Pid, "/real/kubelet.sock", "--mount-namespace "+namespace)
		inside := runJSON(t, 3, "--profile", "kubeadm", "--mount-namespace", namespace)
		if wantUser(t, inside, cmd.Process.Pid); strings.Contains(inside.Summary, "--mount-namespace") {
			t.Errorf("got:\n%s", inside.Summary)
		}
	})
}

func TestContainerUsesItsLayersAndItsRootfs(t *testing.T) {
	onHost(t, func(t *testing.T) {
		const store, rootfs = "/var/lib/my runtime", "/run/runtime/c/rootfs"
		h.Build(t, "file /image/f", "dir /mnt")
		h.Mkdir(t, store+"/upper")
		h.Mkdir(t, store+"/work")
		h.Mount(t, "overlay", rootfs, "userxattr,lowerdir=/image,upperdir="+store+"/upper,workdir="+store+"/work")
		startProcess(t, true, slave)
		pid, _ := startProcess(t, true, slave+"mount --bind "+rootfs+" /mnt")
		wantRefusal(t, []string{"--remove", store}, store+"/upper", rootfs)
		wantUser(t, runJSON(t, 3, "--remove", "/run/runtime"), pid, rootfs)
		wantUser(t, runJSON(t, 3, "--remove", store, "--remove", "/run/runtime"), pid)
	})
}

func TestOurOwnPodIsNoUser(t *testing.T) {
	onHost(t, func(t *testing.T) {
		busyNode(t)
		cmd := tool(t)
		cmd = exec.Command("/bin/sh", "-ec", slave+"mount --bind "+emptyDir+` /mnt; cd /var/lib/etcd; "$@" & cd /; wait $!`, "sh", cmd.Path,
			"--profile", "kubeadm", "--yes", "--mount-namespace", "/proc/1/ns/mnt")
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS}
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("%v\n%s", err, output)
		}
		wantKubeadmReset(t)
	})
}

func TestBlindScanSaysSo(t *testing.T) {
	onHost(t, func(t *testing.T) {
		h.Write(t, "/x/f")
		h.OnOwnThread(t, func() {
			h.DropCapabilities(t)
			wantText(t, runJSON(t, 3, "--remove", "/x").Summary, "CAP_SYS_PTRACE", "PID 1 ", confinedNote)
			h.WantFiles(t, "/x/f")
			wantText(t, runJSON(t, 0, "--remove", "/x", anyway).Summary, "may still be in use")
		})
	})
}

func TestScanAsksNoMountAsRoot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		hung := fusetest.Mount(t, "/data", kubelet+"/hung")
		pid, _ := startProcess(t, false, "cd "+kubelet+"/hung")
		hung.Stall()
		wantUser(t, runJSON(t, 3, "--profile", "kubeadm"), pid, kubelet+"/hung")
	})
}

// Without CAP_SYS_PTRACE, hidepid leaves out the processes of other users and those with more capabilities.
func TestProcessesThatProcHidesAreARefusal(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		startProcess(t, false, "cd /var/lib/etcd/member")
		for _, hidepid := range []string{"1", "2"} {
			h.Must(t, unix.Mount("", "/proc", "", unix.MS_REMOUNT, hiding(hidepid)))
			h.OnOwnThread(t, func() {
				h.Must(t, unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_PTRACE, 0, 0, 0))
				wantRefusal(t, kubeadm, "hidepid", "CAP_SYS_PTRACE", anyway)
				wantRefusal(t, append(kubeadm, "--before-unmount", "true"), "hidepid")
			})
		}
		wantUntouched(t)
		h.Write(t, "/x/f")
		wantNoUser(t, runJSON(t, 0, "--remove", "/x"))
	})
}

// hiding returns the options for /proc. Unless it is given another group, root's sees every process.
func hiding(hidepid string) string {
	if h.InUserNamespace() {
		return "hidepid=" + hidepid
	}
	return "gid=1,hidepid=" + hidepid
}

// asHiddenInit becomes the tool, as PID 1 of a node with an etcd that it cannot see.
var asHiddenInit = h.Program{Name: "hidden-init", Main: func(args []string) error {
	runtime.LockOSThread()
	etcd := exec.Command("sleep", "600")
	etcd.Dir = etcdDir + "/member"
	if err := errors.Join(unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""), unix.Mount("proc", "/proc", "proc", 0, hiding("2")),
		etcd.Start(), unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_SYS_PTRACE, 0, 0, 0)); err != nil {
		return err
	}
	return unix.Exec(args[0], args, nil)
}}

func TestProcMayHideProcessesAlthoughItShowsTheFirst(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		cmd := asHiddenInit.Command(t, tool(t, "--profile", "kubeadm", "--yes").Args...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWPID}
		output, _ := cmd.CombinedOutput()
		wantText(t, string(output), "hidepid")
		wantNothingDeleted(t)
	})
}

func TestUnrelatedProcessThatIsStuckIsNamedAsRoot(t *testing.T) {
	onHost(t, func(t *testing.T) {
		kubeadmNode(t)
		h.Build(t, "file /served/f", "file /served/g")
		server := fusetest.Mount(t, "/served", "/mnt/hung")
		stuck := h.Holder.Command(t, "stuck-map", "/mnt/hung")
		stop := h.Start(t, stuck)
		defer stop()
		defer server.Kill()
		server.Stall()
		h.Write(t, "/mnt/lock")
		h.Eventually(t, "the process to be stuck", func() bool {
			status, _ := tryJSON(t, "--profile", "kubeadm", "--dry-run")
			return status != 0
		})
		wantText(t, runJSON(t, 3, kubeadm...).Summary, "stuck", fmt.Sprint("PID ", stuck.Process.Pid, " "), anyway)
		wantUntouched(t)
	})
}
