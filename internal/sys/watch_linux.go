package sys

import "golang.org/x/sys/unix"

// A Watch is an open mount table. It knows whether any mount of the namespace has
// come, gone or moved, and finds that out without reading it or touching a mount.
type Watch int

// Changed speaks of the time since it was last called, or since the watch began.
func (w Watch) Changed() bool {
	events, err := unix.Poll([]unix.PollFd{{Fd: int32(w), Events: unix.POLLPRI}}, 0)
	return events != 0 || err != nil
}

// Watch begins a watch, until Unwatch. To open one costs as much as a check and a mark
// together, so they are used again.
func (v *View) Watch() (Watch, error) {
	v.mu.Lock()
	if last := len(v.watches) - 1; last >= 0 {
		w := v.watches[last]
		v.watches = v.watches[:last]
		v.mu.Unlock()
		w.Changed()
		return w, nil
	}
	v.mu.Unlock()
	fd, err := v.OpenThreadFile("mountinfo", unix.O_RDONLY)
	return Watch(fd), err
}

// Unwatch ends a watch.
func (v *View) Unwatch(w Watch) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.watches = append(v.watches, w)
}
