package main

import (
	"flag"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
)

// Scripts depend on what these tests pin. Add to it; never change or remove.

func TestFlagsArePinnedAndDocumented(t *testing.T) {
	var got []string
	new(settings).flagSet().VisitAll(func(f *flag.Flag) {
		if got = append(got, f.Name); !strings.Contains(usage, "  --"+f.Name+" ") {
			t.Errorf("--%s is not in the help", f.Name)
		}
	})
	want := strings.Fields(`before-delete before-unmount command-timeout delay detach dry-run empty force json keep
		may-detach-mounts mount-namespace profile refuse-in-use remove remove-if-empty require retry-busy timeout
		try-before-delete try-before-unmount unlock yes`)
	if !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestResultsAndExitCodesArePinned(t *testing.T) {
	got := map[string]int{}
	for _, r := range []result{clean, planned, remains, misused, refused} {
		got[string(r)] = (&report{Result: r}).exitCode()
	}
	if want := map[string]int{"clean": 0, "planned": 0, "remains": 1, "usage": 2, "refused": 3}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestStepNamesArePinned(t *testing.T) {
	var got []string
	for _, stage := range new(reset).steps() {
		for _, s := range stage {
			got = append(got, s.name)
		}
	}
	slices.Sort(got)
	if want := strings.Fields("before-delete before-unmount confirm delay delete guard in-use plan sysctl unmount verify"); !slices.Equal(slices.Compact(got), want) {
		t.Errorf("got %q", got)
	}
}

func shape(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Slice:
		return "[" + shape(t.Elem()) + "]"
	case reflect.Struct:
		var fields []string
		for _, field := range reflect.VisibleFields(t) {
			if field.IsExported() && field.Tag.Get("json") != "-" {
				fields = append(fields, field.Tag.Get("json")+":"+shape(field.Type))
			}
		}
		return fmt.Sprintf("{%s}", strings.Join(fields, " "))
	default:
		return t.Kind().String()
	}
}

func TestJSONFieldsArePinned(t *testing.T) {
	want := strings.Join(strings.Fields(`{result:string dry_run:bool changed:bool
		targets:[{path:string action:string mounts:[{path:string fstype:string network:bool}] delete:[string] entries:int}]
		unmounted:int deleted:int detached:[string] forced:[string] left_outside:[string]
		problems:[{step:string path:string error:string
			holders:[{how:string pid:int command:string namespace:string device:string pod:string container:string service:string}] advice:string}]
		warnings:[string] summary:string}`), " ")
	if got := shape(reflect.TypeFor[report]()); got != want {
		t.Errorf("got %s", got)
	}
	if empty := newReport(false).json(); strings.Contains(empty, "null") {
		t.Errorf("a list is null in %s", empty)
	}
}
