// Command apilist prints the exported API of the module's public packages on Linux, with one line for
// each name, in the style of the Go project's api folder. Run it in the module's top directory.
// .ci/api compares its output with the record.
package main

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"log"
	"os"
	"os/exec"
	"slices"
	"strings"
)

func main() {
	log.SetFlags(0)
	exports, err := publicPackages()
	if err != nil {
		log.Fatal("go list: ", err)
	}
	compiled := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(exports[path])
	})
	var lines []string
	for path := range exports {
		pkg, err := compiled.Import(path)
		if err != nil {
			log.Fatal(err)
		}
		l := listing{pkg: pkg}
		for _, name := range pkg.Scope().Names() {
			if token.IsExported(name) {
				l.addObject(pkg.Scope().Lookup(name))
			}
		}
		lines = append(lines, l.lines...)
	}
	slices.Sort(lines)
	fmt.Println(strings.Join(lines, "\n"))
}

// publicPackages compiles the packages that another module can import. It returns the files of their
// export data, by import path.
func publicPackages() (map[string]string, error) {
	cmd := exec.Command("go", "list", "-export", "-f", `{{if ne .Name "main"}}{{.ImportPath}} {{.Export}}{{end}}`, "./...")
	cmd.Env = append(os.Environ(), "GOOS=linux")
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	exports := map[string]string{}
	for line := range strings.Lines(string(output)) {
		path, file, ok := strings.Cut(strings.TrimSpace(line), " ")
		if ok && !strings.Contains(path+"/", "/internal/") {
			exports[path] = file
		}
	}
	return exports, err
}

// A listing is the lines of one package.
type listing struct {
	pkg   *types.Package
	lines []string
}

func (l *listing) add(line string) { l.lines = append(l.lines, "pkg "+l.pkg.Name()+", "+line) }

func (l *listing) addObject(object types.Object) {
	name := object.Name()
	switch object := object.(type) {
	case *types.Const:
		l.add("const " + name + " " + l.spell(object.Type()) + " = " + object.Val().ExactString())
	case *types.Var:
		l.add("var " + name + " " + l.spell(object.Type()))
	case *types.Func:
		l.add("func " + name + l.signature(object.Signature()))
	case *types.TypeName:
		if object.IsAlias() {
			l.add("type " + name + " = " + l.spell(types.Unalias(object.Type())))
		}
		// The members of an alias are listed too, since its target may be in an internal package.
		l.addType(name, object.Type())
		l.addMethods(name, object.Type())
	}
}

func (l *listing) addType(name string, t types.Type) {
	switch underlying := t.Underlying().(type) {
	case *types.Struct:
		head := "type " + name + " struct"
		l.add(head)
		// Even an unexported field can make a caller's == stop compiling.
		if types.Comparable(t) {
			l.add(head + ", comparable")
		}
		for field := range underlying.Fields() {
			if field.Embedded() && field.Exported() {
				l.add(head + ", embedded " + l.spell(field.Type()))
			} else if field.Exported() {
				l.add(head + ", " + field.Name() + " " + l.spell(field.Type()))
			}
		}
	case *types.Interface:
		// A new method breaks the callers' implementations, so it has to change a line and not just add one.
		var methods []string
		for method := range underlying.Methods() {
			methods = append(methods, method.Name())
		}
		l.add("type " + name + " interface { " + strings.Join(methods, ", ") + " }")
	default:
		l.add("type " + name + " " + l.spell(underlying))
	}
}

// addMethods adds the methods of t and of its pointer, including promoted methods.
func (l *listing) addMethods(name string, t types.Type) {
	ofValue := types.NewMethodSet(t)
	add := func(receiver string, method types.Object) {
		if method.Exported() {
			l.add("method (" + receiver + ") " + method.Name() + l.signature(method.(*types.Func).Signature()))
		}
	}
	for method := range ofValue.Methods() {
		add(name, method.Obj())
	}
	for method := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		if ofValue.Lookup(method.Obj().Pkg(), method.Obj().Name()) == nil {
			add("*"+name, method.Obj())
		}
	}
}

// signature leaves out the names of parameters and results, which no caller depends on.
func (l *listing) signature(s *types.Signature) string {
	unnamed := func(tuple *types.Tuple) *types.Tuple {
		var variables []*types.Var
		for v := range tuple.Variables() {
			variables = append(variables, types.NewParam(token.NoPos, nil, "", v.Type()))
		}
		return types.NewTuple(variables...)
	}
	bare := types.NewSignatureType(nil, nil, nil, unnamed(s.Params()), unnamed(s.Results()), s.Variadic())
	return strings.TrimPrefix(l.spell(bare), "func")
}

// spell names other packages by their paths, because k8s.io/mount-utils is also called mount. The
// module's own path is left out.
func (l *listing) spell(t types.Type) string {
	return types.TypeString(t, func(other *types.Package) string {
		if other == l.pkg {
			return ""
		}
		return strings.TrimPrefix(other.Path(), "github.com/teardown/teardown/")
	})
}
