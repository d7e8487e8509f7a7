package mounttest

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"unicode/utf16"
	"unicode/utf8"
)

// newLineScanner returns a scanner for the lines of a saved mount table. The scanner converts
// UTF-16 to UTF-8 and accepts LF, CRLF or CR line endings, because the table may have been saved on
// another operating system. It buffers at most maxLineLength bytes.
func newLineScanner(mountinfo io.Reader) *bufio.Scanner {
	var sawLF, splitAtCR bool
	lines := bufio.NewScanner(asUTF8(bufio.NewReader(mountinfo)))
	lines.Buffer(nil, maxLineLength)
	lines.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		// A path can contain a CR, which the kernel does not escape. So treat CR as the line ending
		// only if there is no LF in the whole input, or in its first maxLineLength bytes.
		if !sawLF && !splitAtCR {
			sawLF = bytes.IndexByte(data, '\n') >= 0
			splitAtCR = !sawLF && (atEOF || len(data) == maxLineLength)
		}
		if splitAtCR {
			if end := bytes.IndexByte(data, '\r'); end >= 0 {
				return end + 1, data[:end], nil
			}
		}
		return bufio.ScanLines(data, atEOF)
	})
	return lines
}

// asUTF8 returns a reader that converts source to UTF-8 if source starts with a UTF-16 byte order
// mark. Any other input is passed through unchanged. Windows PowerShell's > operator writes UTF-16
// files.
func asUTF8(source *bufio.Reader) io.Reader {
	switch mark, err := source.Peek(2); {
	case err != nil:
		return io.MultiReader(bytes.NewReader(mark), failedReader{err})
	case string(mark) == "\xff\xfe":
		return &utf16Reader{source: source, order: binary.LittleEndian}
	case string(mark) == "\xfe\xff":
		return &utf16Reader{source: source, order: binary.BigEndian}
	}
	return source
}

// A failedReader returns err from every Read. asUTF8 uses it to pass on an error that it got from
// Peek, because the underlying reader might not return that error a second time.
type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }

var errUnpairedSurrogate = errors.New("it is not valid UTF-16")

// A utf16Reader reads UTF-16 text from source and returns it as UTF-8.
type utf16Reader struct {
	source  *bufio.Reader
	order   binary.ByteOrder
	decoded bytes.Buffer // UTF-8 text that Read has not returned yet
	err     error        // the first error, which Read returns once decoded is empty
}

func (r *utf16Reader) Read(p []byte) (int, error) {
	for r.err == nil && r.decoded.Len() < len(p) {
		char := r.readCodeUnit()
		if utf16.IsSurrogate(char) {
			// A surrogate must be followed by the other half of its pair. Otherwise fail, because
			// carrying on would drop the code unit that was just read, which could be a line
			// ending.
			char = utf16.DecodeRune(char, r.readCodeUnit())
			if char == utf8.RuneError && r.err == nil {
				r.err = errUnpairedSurrogate
			}
		}
		if r.err == nil {
			r.decoded.WriteRune(char)
		}
	}
	if r.decoded.Len() == 0 {
		return 0, r.err
	}
	return r.decoded.Read(p)
}

// readCodeUnit reads one 16-bit code unit. If reading fails, it sets r.err and returns 0.
func (r *utf16Reader) readCodeUnit() rune {
	var pair []byte
	pair, r.err = r.source.Peek(2)
	if r.err != nil {
		return 0
	}
	_, r.err = r.source.Discard(2)
	return rune(r.order.Uint16(pair))
}
