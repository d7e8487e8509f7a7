package main

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"unicode/utf8"
)

const clearLine = "\r\x1b[K"

// A screen is where all text for people goes, so that none of it reaches the
// terminal with a control character in it.
type screen struct {
	mu        sync.Mutex
	out       *output
	width     int // 0 unless out is a terminal that can redraw a line
	hasStatus bool
}

func newScreen(out *output) *screen {
	if os.Getenv("TERM") == "dumb" {
		return &screen{out: out}
	}
	return &screen{out: out, width: terminalWidth(out.file)}
}

// status replaces the progress line. Without a terminal it is dropped.
func (s *screen) status(text string) {
	if s.width == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.out.write(clearLine + fit(printable(text), s.width-1))
	s.hasStatus = text != ""
}

// progress is the progress line on a terminal, and a plain line otherwise.
func (s *screen) progress(text string) {
	if s.width == 0 {
		s.line(text)
	}
	s.status(text)
}

func (s *screen) line(text string) { s.print(printable(text)) }

// print takes lines whose names are quoted already.
func (s *screen) print(text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var safe strings.Builder
	if s.hasStatus {
		safe.WriteString(clearLine)
		s.hasStatus = false
	}
	for line := range strings.SplitSeq(text, "\n") {
		safe.WriteString(printable(line) + "\n")
	}
	s.out.write(safe.String())
}

// fit cuts text to a number of columns, taking any non-ASCII character for a wide one.
func fit(text string, columns int) string {
	for i, r := range text {
		if columns -= min(utf8.RuneLen(r), 2); columns < 0 {
			return text[:i]
		}
	}
	return text
}

// printable escapes control characters and bytes that are not UTF-8.
func printable(text string) string {
	var safe strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if strconv.IsPrint(r) && (r != utf8.RuneError || size > 1) {
			safe.WriteString(text[:size])
		} else {
			safe.WriteString(strings.Trim(strconv.Quote(text[:size]), `"`))
		}
		text = text[size:]
	}
	return safe.String()
}

// quote leaves a plain name as it is.
func quote(text string) string {
	if printable(text) != text || strings.ContainsAny(text, ` "\`) {
		return strconv.Quote(text)
	}
	return text
}

func count(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprint(n, " ", many)
}

// A lineWriter shows a command's output, indented.
type lineWriter struct {
	mu      sync.Mutex
	screen  *screen
	partial []byte
}

func (w *lineWriter) Write(output []byte) (int, error) {
	const longestLine = 16 << 10
	w.mu.Lock()
	defer w.mu.Unlock()
	for line := range bytes.Lines(output) {
		if w.partial = append(w.partial, line...); bytes.HasSuffix(line, []byte("\n")) || len(w.partial) > longestLine {
			w.show()
		}
	}
	return len(output), nil
}

func (w *lineWriter) flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.partial) > 0 {
		w.show()
	}
}

func (w *lineWriter) show() {
	w.screen.line("  | " + strings.ReplaceAll(strings.TrimRight(string(w.partial), "\r\n"), "\t", "    "))
	w.partial = w.partial[:0]
}
