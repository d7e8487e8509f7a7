//go:build source

package readable

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

const top = "../../../"

// eachNode visits the syntax of the library's files, other than tests. report fails the test at a node.
func eachNode(t *testing.T, visit func(node ast.Node, line func(ast.Node) int, report func(ast.Node, string))) {
	t.Helper()
	for _, dir := range []string{"cleanup", "mount", "mount/*", "sysctl", "internal/*"} {
		paths, _ := filepath.Glob(top + dir + "/*.go")
		if len(paths) == 0 {
			t.Fatalf("no files in %s", dir)
		}
		for _, path := range slices.DeleteFunc(paths, func(path string) bool { return strings.HasSuffix(path, "_test.go") }) {
			positions := token.NewFileSet()
			file, err := parser.ParseFile(positions, path, nil, 0)
			h.Must(t, err)
			line := func(node ast.Node) int { return positions.Position(node.Pos()).Line }
			for node := range ast.Preorder(file) {
				visit(node, line, func(at ast.Node, fault string) {
					t.Errorf("%s:%d: %s", strings.TrimPrefix(path, top), line(at), fault)
				})
			}
		}
	}
}

func TestSourceHasOneStatementALine(t *testing.T) {
	eachNode(t, func(node ast.Node, line func(ast.Node) int, report func(ast.Node, string)) {
		var statements []ast.Stmt
		switch node := node.(type) {
		case *ast.BlockStmt:
			statements = node.List
		case *ast.CaseClause:
			statements = node.Body
		case *ast.CommClause:
			statements = node.Body
		}
		for i, statement := range statements {
			if i > 0 && line(statement) == line(statements[i-1]) {
				report(statement, "two statements on one line")
			}
			if assignment, ok := statement.(*ast.AssignStmt); ok && len(assignment.Rhs) > 1 {
				report(statement, "several assignments in one statement")
			}
		}
	})
}

func TestSourceHidesNoEffectInAHeader(t *testing.T) {
	eachNode(t, func(node ast.Node, _ func(ast.Node) int, report func(ast.Node, string)) {
		var header ast.Stmt
		switch node := node.(type) {
		case *ast.IfStmt:
			header = node.Init
		case *ast.SwitchStmt:
			header = node.Init
		}
		if header == nil {
			return
		}
		isNoVariable := func(target ast.Expr) bool {
			_, isVariable := target.(*ast.Ident)
			return !isVariable
		}
		assignment, ok := header.(*ast.AssignStmt)
		if !ok || len(assignment.Rhs) > 1 || slices.ContainsFunc(assignment.Lhs, isNoVariable) {
			report(header, "an if or switch header may only give the result of one expression to variables")
		}
	})
}

func TestSourceEmbedsNoState(t *testing.T) {
	eachNode(t, func(node ast.Node, _ func(ast.Node) int, report func(ast.Node, string)) {
		if node, ok := node.(*ast.StructType); ok {
			for _, field := range node.Fields.List {
				// A mounttree.Node is a Mount with links to other nodes, and that Mount never changes.
				if name := types.ExprString(field.Type); len(field.Names) == 0 && name != "Mount" {
					report(field, name+" is embedded")
				}
			}
		}
	})
}
