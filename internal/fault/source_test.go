//go:build source

package fault

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var positions = token.NewFileSet()

// nodes returns every node of the files in the given directories, other than tests.
func nodes(t *testing.T, dirs ...string) (all []ast.Node) {
	t.Helper()
	for _, dir := range dirs {
		paths, _ := filepath.Glob("../../" + dir + "/*.go")
		if len(paths) == 0 {
			t.Fatalf("%s has no source", dir)
		}
		for _, path := range slices.DeleteFunc(paths, func(path string) bool { return strings.HasSuffix(path, "_test.go") }) {
			file, err := parser.ParseFile(positions, path, nil, 0)
			if err != nil {
				t.Fatal(err)
			}
			all = slices.AppendSeq(all, ast.Preorder(file))
		}
	}
	return all
}

func library(t *testing.T) []ast.Node {
	return nodes(t, "internal/*", "mount", "mount/kubemount", "cleanup")
}

// nameOf returns the last name in x, as in "Op" for c.Op, or "" if x is no name.
func nameOf(x ast.Expr) string {
	switch x := x.(type) {
	case *ast.Ident:
		return x.Name
	case *ast.SelectorExpr:
		return x.Sel.Name
	}
	return ""
}

// eachBinding visits every value that is given to a variable, a constant or a field by name.
func eachBinding(all []ast.Node, visit func(name string, value ast.Expr)) {
	for _, node := range all {
		switch node := node.(type) {
		case *ast.KeyValueExpr:
			visit(nameOf(node.Key), node.Value)
		case *ast.ValueSpec:
			for i, value := range node.Values {
				visit(node.Names[i].Name, value)
			}
		case *ast.AssignStmt:
			for i, value := range node.Rhs {
				visit(nameOf(node.Lhs[i]), value)
			}
		}
	}
}

// eachArgument visits every value that is given to a string parameter of a function of the library. It
// knows a function by its name and its number of parameters.
func eachArgument(all []ast.Node, visit func(parameter string, value ast.Expr)) {
	functions := map[string][]*ast.FieldList{}
	for _, node := range all {
		if f, ok := node.(*ast.FuncDecl); ok {
			functions[f.Name.Name] = append(functions[f.Name.Name], f.Type.Params)
		}
	}
	eachBinding(all, func(name string, value ast.Expr) {
		if f, ok := value.(*ast.FuncLit); ok {
			functions[name] = append(functions[name], f.Type.Params)
		}
	})
	for _, node := range all {
		call, ok := node.(*ast.CallExpr)
		if !ok {
			continue
		}
		for _, parameters := range functions[nameOf(call.Fun)] {
			i, fits := 0, parameters.NumFields() == len(call.Args)
			if len(parameters.List) > 0 {
				_, isVariadic := parameters.List[len(parameters.List)-1].Type.(*ast.Ellipsis)
				fits = fits || isVariadic
			}
			for _, field := range parameters.List {
				for _, name := range field.Names {
					if fits && i < len(call.Args) && nameOf(field.Type) == "string" {
						visit(name.Name, call.Args[i])
					}
					i++
				}
			}
		}
	}
}

// The library passes these values on only under the names op and how, so each starts as a constant.
func TestSourceTakesEveryOpAndHowFromAConstantOfPackageMount(t *testing.T) {
	isConstant := regexp.MustCompile(`^(Op|How)[A-Z]`).MatchString
	isUsed := map[string]bool{}
	eachBinding(nodes(t, "mount"), func(name string, _ ast.Expr) {
		if isConstant(name) {
			isUsed[name] = false
		}
	})
	check := func(name string, value ast.Expr) {
		literal, isStruct := value.(*ast.CompositeLit)
		if !strings.EqualFold(name, "op") && !strings.EqualFold(name, "how") || isStruct && nameOf(literal.Type) == "OpenHow" {
			return
		}
		given := nameOf(value)
		if _, isExported := isUsed[given]; isExported && strings.HasPrefix(strings.ToLower(given), strings.ToLower(name)) {
			isUsed[given] = true
		} else if !strings.EqualFold(given, name) {
			t.Errorf("%v: this %s is no constant of package mount", positions.Position(value.Pos()), name)
		}
	}
	all := library(t)
	eachBinding(all, check)
	eachArgument(all, check)
	for name, used := range isUsed {
		if !used {
			t.Errorf("nothing produces mount.%s", name)
		}
	}
}

// exportedFunctions returns the names of the options and other functions that a caller can use.
func exportedFunctions(t *testing.T) (names []string) {
	for _, node := range nodes(t, "mount", "cleanup", "sysctl") {
		if f, ok := node.(*ast.FuncDecl); ok && f.Recv == nil && f.Name.IsExported() {
			names = append(names, f.Name.Name)
		}
	}
	return names
}

// eachText visits the string literals in x.
func eachText(x ast.Node, visit func(*ast.BasicLit)) {
	for node := range ast.Preorder(x) {
		if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
			visit(literal)
		}
	}
}

func TestSourceAdvisesOptionsOnlyInOffers(t *testing.T) {
	all, functions := library(t), exportedFunctions(t)
	isOffer := map[*ast.BasicLit]bool{}
	note := func(name string, value ast.Expr) {
		if strings.EqualFold(name, "offer") {
			eachText(value, func(text *ast.BasicLit) { isOffer[text] = true })
		}
	}
	eachBinding(all, note)
	eachArgument(all, note)
	advises := regexp.MustCompile(`\b(pass|use|without|or) (mount\.|cleanup\.|(` + strings.Join(functions, "|") + `)\b)`).MatchString
	for _, node := range all {
		if f, ok := node.(*ast.FuncDecl); ok && f.Name.Name == "detachHintFor" { // its result is an offer
			note("offer", &ast.FuncLit{Type: f.Type, Body: f.Body})
		}
		if text, ok := node.(*ast.BasicLit); ok && advises(text.Value) && !isOffer[text] {
			t.Errorf("%v: %s names an option, which an operator cannot pass", positions.Position(text.Pos()), text.Value)
		}
	}
}

func TestSourceOffersOnlyRemediesThatExist(t *testing.T) {
	known := append(exportedFunctions(t), "Force(Never)")
	for _, node := range library(t) {
		call, ok := node.(*ast.CallExpr)
		if !ok || nameOf(call.Fun) != "Offer" {
			continue
		}
		for _, remedy := range call.Args[2:] {
			eachText(remedy, func(text *ast.BasicLit) {
				if !slices.Contains(known, strings.Trim(text.Value, `"`)) {
					t.Errorf("%v: there is no %s", positions.Position(text.Pos()), text.Value)
				}
			})
		}
	}
}
