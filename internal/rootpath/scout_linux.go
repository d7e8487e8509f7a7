package rootpath

import (
	"context"
	"errors"
	"fmt"
	"path"

	"github.com/teardown/teardown/internal/fault"
	"github.com/teardown/teardown/internal/sys"
	"github.com/teardown/teardown/internal/worker"
)

// lookUp is pool.Do for work that looks up absolute paths.
//
// If the same work is running already, it may be blocked on a dead server. To wait for it
// would be wrong once that mount has been detached and a healthy one has the path. To go
// ahead would block a thread for each call. So the paths are scouted, and the work is
// named by the mounts that they run through now.
func lookUp(ctx context.Context, pool *worker.Pool, name string, paths []string, run func(*worker.Task) error) error {
	if _, running := pool.Blocked(worker.Work{Name: name}); running {
		for _, absolute := range paths {
			via, err := scout(ctx, pool, absolute)
			if errors.Is(err, fault.ErrInFlight) {
				return err
			}
			name += fmt.Sprint(" via ", via) // any other error is for run to meet and explain
		}
	}
	return pool.Do(ctx, worker.Work{Name: name}, run)
}

// scout follows a path one element at a time, and returns the mount of the last directory
// that it reached. Each step is named by the mount that it asks, so it waits for a step
// that is blocked there, and for no other.
func scout(ctx context.Context, pool *worker.Pool, absolute string) (via uint64, err error) {
	via = pool.View.ID.Root.Mount
	mountOf := map[string]uint64{"/": via}
	_, err = realPath(absolute, func(parent, name string) (bool, string, error) {
		var found struct {
			isDir  bool
			target string
			mount  uint64
		}
		child := path.Join(parent, name)
		err := pool.Do(ctx, worker.Work{Name: "scout " + child, Via: mountOf[parent]}, func(t *worker.Task) (err error) {
			if found.isDir, found.target, err = inspect(parent, name); found.isDir {
				found.mount, err = mountAt(t.View, child)
			}
			return err
		})
		if err != nil {
			return false, "", err
		}
		if found.isDir {
			mountOf[child], via = found.mount, found.mount
		}
		return found.isDir, found.target, nil
	})
	return via, err
}

func mountAt(view *sys.View, path string) (uint64, error) {
	dir, err := sys.PinDir(path)
	if err != nil {
		return 0, err
	}
	defer sys.Close(dir)
	return view.MountID(dir)
}
