// Reset is the core of a tool like "kubeadm reset", for you to copy. It refuses a node that is in use,
// prints the plan, and with -yes tears the node's directories down and reports.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"time"

	"go.uber.org/multierr"

	"github.com/teardown/teardown/cleanup"
	"github.com/teardown/teardown/mount"
	"github.com/teardown/teardown/sysctl"
)

// Each directory stays, with its disk or symlink. Add etcd's only if you know it to be this node's own.
var (
	targets = []cleanup.Target{{Path: "/var/lib/kubelet"}, {Path: "/etc/kubernetes/manifests"}, {Path: "/etc/kubernetes/pki"}}
	options = []cleanup.Option{cleanup.FollowRoot(), cleanup.EmptyMountedRoot()}
)

func main() {
	yes := flag.Bool("yes", false, "reset the node, instead of only printing the plan")
	flag.Parse()
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	err := reset(ctx, *yes)
	if cancel(); err != nil {
		log.Fatalf("the node is not reset: %+v", mount.ForOperator(err)) // %+v gives each failure a line
	}
}

func reset(ctx context.Context, yes bool) error {
	if err := refuseUsers(ctx); err != nil {
		return err
	}
	if err := printPlan(ctx); err != nil || !yes {
		return err
	}
	if _, err := sysctl.EnsureMayDetachMounts(); err != nil {
		log.Print(err) // The teardown may work without it, and says so if it does not.
	}
	// The guard runs before the unmount and before the deletion, so a kubelet that restarts stops the reset.
	deleted := 0
	count := cleanup.OnEvent(func(cleanup.Event) { deleted++ })
	if err := cleanup.TeardownAll(ctx, targets, append(options, cleanup.Guard(refuseUsers), count)...); err != nil {
		return err
	}
	fmt.Printf("The directories are reset. Deleted %d entries.\n", deleted)
	return nil
}

// refuseUsers also fails if not every process could be inspected.
func refuseUsers(ctx context.Context) error {
	users, err := cleanup.Users(ctx, targets, options...)
	for _, user := range users {
		fmt.Println(user)
		err = cmp.Or(err, errors.New("it is in use: stop the kubelet and the containers first"))
	}
	return err
}

// printPlan returns what the teardown would refuse.
func printPlan(ctx context.Context) error {
	plans, err := cleanup.PreviewAll(ctx, targets, options...)
	for _, plan := range plans {
		for _, m := range plan.Unmount {
			fmt.Printf("unmount %q\n", m.Path)
		}
		for _, path := range plan.Delete {
			fmt.Printf("delete %q\n", path)
		}
		err = multierr.Append(err, multierr.Combine(plan.Refused...))
	}
	return err
}
