// Package readable checks that the code which importers link keeps to the layout rules in
// docs/architecture.md. It has only tests.
package readable
