package remove

import "io/fs"

// isOtherVolume reports whether entry may have a real volume mounted on it, which no fake lists. Package os
// shows a mounted folder or a junction as an irregular file.
func isOtherVolume(entry, _ fs.FileInfo) bool { return entry.Mode()&fs.ModeIrregular != 0 }
