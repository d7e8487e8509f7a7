package rootpath

import (
	"strings"

	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// spellingOf returns the path of pin as the mount table has it. That differs from the
// one that led there on a filesystem that folds case.
func spellingOf(view *sys.View, pin int, given string) (string, error) {
	name, err := view.NameOf(pin)
	if err != nil || name == given || strings.Count(name, "/") != strings.Count(given, "/") { // such as "net:[1]"
		return given, err
	}
	// Or it has just been renamed. Then the given path no longer leads there.
	again, err := sys.PinPath(given)
	if err != nil {
		return given, unlessMissing(err)
	}
	defer sys.Close(again)
	if now, err := view.NameOf(again); err != nil || now != name {
		return given, err
	}
	return name, nil
}

// list visits the entries of a pinned directory for as long as visit wants more.
func list(t *worker.Task, pin int, visit func(sys.Entry) (more bool, err error)) error {
	dir, err := sys.OpenPinnedDir(pin)
	if err != nil {
		return err
	}
	defer sys.Close(dir)
	buffer := make([]byte, 8<<10)
	for t.Err() == nil {
		batch, err := sys.ReadBatch(dir, buffer)
		if t.Beat(); len(batch) == 0 {
			return err
		}
		for entry := range batch.Entries() {
			if entry.IsDot() {
				continue
			}
			if more, err := visit(entry); err != nil || !more {
				return err
			}
		}
	}
	return t.Err()
}
