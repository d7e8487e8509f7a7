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

// scanLines undoes what saving a capture on another system does to it. It holds one line at a time.
func scanLines(capture io.Reader) *bufio.Scanner {
	var sawLF, endsInCR bool
	lines := bufio.NewScanner(decode(bufio.NewReader(capture)))
	lines.Buffer(nil, maxLineLength)
	lines.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		// A name may hold a CR, so that ends a line only where no LF does.
		if !sawLF && !endsInCR {
			sawLF = bytes.IndexByte(data, '\n') >= 0
			endsInCR = !sawLF && (atEOF || len(data) == maxLineLength)
		}
		if endsInCR {
			if end := bytes.IndexByte(data, '\r'); end >= 0 {
				return end + 1, data[:end], nil
			}
		}
		return bufio.ScanLines(data, atEOF)
	})
	return lines
}

// decode goes by the byte order mark alone. PowerShell's > writes UTF-16.
func decode(source *bufio.Reader) io.Reader {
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

// A failedReader repeats an error that its source may give only once.
type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }

var errHalfPair = errors.New("it is not valid UTF-16")

// A utf16Reader gives its source as UTF-8.
type utf16Reader struct {
	source  *bufio.Reader
	order   binary.ByteOrder
	decoded bytes.Buffer
	err     error
}

func (r *utf16Reader) Read(p []byte) (int, error) {
	for r.err == nil && r.decoded.Len() < len(p) {
		char := r.unit()
		if utf16.IsSurrogate(char) {
			// Half a pair must not swallow what follows, which may end the line.
			if char = utf16.DecodeRune(char, r.unit()); char == utf8.RuneError && r.err == nil {
				r.err = errHalfPair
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

func (r *utf16Reader) unit() rune {
	var pair []byte
	if pair, r.err = r.source.Peek(2); r.err != nil {
		return 0
	}
	_, r.err = r.source.Discard(2)
	return rune(r.order.Uint16(pair))
}
