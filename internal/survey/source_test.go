//go:build source

package survey

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	changeFile         = "../sys/change_linux.go"
	changeFileOffLinux = "../sys/change_other.go"
)

// harmless are the calls into the system that change no mount and no file.
var harmless = strings.Fields(`
	os.Getenv os.Geteuid os.Getpagesize os.Getpid os.Getwd os.Lstat os.NewFile os.ReadDir os.ReadFile os.Readlink os.SameFile os.Stat
	unix.ByteSliceToString unix.Chroot unix.ClockGettime unix.Close unix.Dup3 unix.Eventfd unix.Faccessat unix.Fchdir unix.FcntlInt
	unix.Fstat unix.Fstatat unix.Fstatfs unix.Getdents unix.Getpid unix.GetsockoptInt unix.Gettid unix.Getwd unix.IoctlGetUint32
	unix.IoctlRetInt unix.Major unix.Minor unix.Mkdev unix.NameToHandleAt unix.OpenTree unix.Openat unix.Openat2 unix.PidfdGetfd unix.PidfdOpen unix.Poll
	unix.FanotifyInit unix.FanotifyMark unix.IoctlLoopGetStatus64 unix.NewFileHandle unix.OpenByHandleAt
	unix.Read unix.Readlinkat unix.Seek unix.Setns unix.Statx unix.Syscall6 unix.Uname unix.Unshare`)

// These would make one of those calls do more than look.
var (
	harmlessByNumber = []string{"unix.SYS_KCMP", "unix.SYS_LISTMOUNT", "unix.SYS_NAME_TO_HANDLE_AT", "unix.SYS_STATMOUNT"}
	forWriting       = []string{"O_WRONLY", "O_RDWR", "O_CREAT", "O_TRUNC"}
)

// sources parses the files that match, other than tests.
func sources(t *testing.T, patterns ...string) map[string]*ast.File {
	t.Helper()
	files := map[string]*ast.File{}
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern)
		if len(paths) == 0 {
			t.Fatalf("no file matches %s", pattern)
		}
		for _, path := range slices.DeleteFunc(paths, func(path string) bool { return strings.HasSuffix(path, "_test.go") }) {
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
			if err != nil {
				t.Fatal(err)
			}
			files[filepath.ToSlash(path)] = file
		}
	}
	return files
}

// eachSelector visits every x.Name, and says whether it is called.
func eachSelector(file *ast.File, visit func(x, name string, called bool)) {
	called := map[ast.Node]bool{}
	for node := range ast.Preorder(file) {
		switch node := node.(type) {
		case *ast.CallExpr:
			called[node.Fun] = true
		case *ast.SelectorExpr:
			x, _ := node.X.(*ast.Ident)
			visit(x.String(), node.Sel.Name, called[node])
		}
	}
}

func TestSourceHasDestructiveCallsInOneFile(t *testing.T) {
	for path, file := range sources(t, "../*/*.go", "../../mount/*.go", "../../cleanup/*.go") {
		eachSelector(file, func(x, name string, called bool) {
			whole := x + "." + name
			intoTheSystem := called && (x == "unix" || x == "os" || x == "syscall") && !slices.Contains(harmless, whole)
			byNumber := strings.HasPrefix(name, "SYS_") && !slices.Contains(harmlessByNumber, whole)
			if path != changeFile && path != changeFileOffLinux && (intoTheSystem || byNumber || slices.Contains(forWriting, name)) {
				t.Errorf("%s has %s, which belongs in %s unless it only looks", path, whole, changeFile)
			}
		})
	}
}

func TestSourceOfThisPackageAndOfDiagnoseOnlyReads(t *testing.T) {
	readsOfKernel := []string{"List", "Listing", "Scope", "Table", "TableOf", "WholeTable"}
	destructive := []string{"InSlaveCopy"}
	for _, declaration := range sources(t, changeFile)[changeFile].Decls {
		if f, ok := declaration.(*ast.FuncDecl); ok {
			destructive = append(destructive, f.Name.Name)
		}
	}
	for path, file := range sources(t, "*.go", "../diagnose/*.go") {
		eachSelector(file, func(x, name string, _ bool) {
			if slices.Contains(destructive, name) || x == "kernel" && !slices.Contains(readsOfKernel, name) {
				t.Errorf("%s has %s.%s", path, x, name)
			}
		})
	}
}
