package main

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// etcdPaths say where on the host an etcd pod keeps its files.
type etcdPaths struct {
	data  string
	parts []string // the database and its log, which may each be on another volume
}

type container struct {
	Command, Args []string
	Env           []struct{ Name, Value string }
	VolumeMounts  []struct {
		Name      string
		MountPath string `yaml:"mountPath"`
		SubPath   string `yaml:"subPath"`
	} `yaml:"volumeMounts"`
}

type podSpecVolume struct {
	Name     string
	HostPath struct{ Path string } `yaml:"hostPath"`
}

// slips are what pasting does to YAML. The parser's messages do not name them, and some it takes for text.
var slips = regexp.MustCompile("(?m)^ *(?:(\t)|(```))|^[^#\n]*(\u00a0)")

func parseEtcdManifest(text string) (found etcdPaths, err error) {
	var pod struct {
		Spec struct {
			Containers []container
			Volumes    []podSpecVolume
		}
	}
	if err = yaml.Unmarshal([]byte(text), &pod); err == nil {
		found, err = findEtcdPaths(pod.Spec.Containers, pod.Spec.Volumes)
	}
	var misfit *yaml.TypeError
	switch slip := slips.FindStringSubmatchIndex(text); {
	case err == nil && found.data != "":
	case slip != nil:
		what := map[byte]string{'\t': "is indented with a tab", '`': "is a Markdown fence", 0xa0: "has a no-break space"}[text[slip[1]-1]]
		err = fmt.Errorf("line %d %s", strings.Count(text[:slip[1]], "\n")+1, what)
	case strings.TrimSpace(text) == "":
		err = errors.New("it is empty")
	case errors.As(err, &misfit): // which speaks of Go's types
		line, _, _ := strings.Cut(misfit.Errors[0], ":")
		err = errors.New(line + " does not fit the manifest of a pod")
	case err == nil:
		err = errors.New("it has no hostPath volume for etcd's data")
	}
	return found, err
}

func findEtcdPaths(containers []container, volumes []podSpecVolume) (found etcdPaths, err error) {
	hostPath := func(name string) (dir string) {
		for _, v := range volumes {
			if v.Name == name && v.HostPath.Path != "" {
				err = cmp.Or(err, pathFlag(func(p string) { dir = p })(v.HostPath.Path))
			}
		}
		return dir
	}
	i := slices.IndexFunc(containers, func(c container) bool { return path.IsAbs(c.option("data-dir")) })
	if i < 0 { // The directory is set in a file or by a variable, so go by the name that kubeadm gives its volume.
		if found.data = hostPath("etcd-data"); found.data != "" {
			found.parts = []string{found.data + "/member"}
		}
		return found, err
	}
	// onHost follows a path in the container through the innermost volume mount that holds it.
	onHost := func(p string) (outside string) {
		longest := 0
		for _, m := range containers[i].VolumeMounts {
			if point := path.Clean(m.MountPath); within(path.Clean(p), point) && len(point) > longest {
				if longest, outside = len(point), hostPath(m.Name); outside != "" {
					outside = path.Join(outside, m.SubPath, path.Clean(p)[len(point):])
				}
			}
		}
		return outside
	}
	data := containers[i].option("data-dir")
	found = etcdPaths{onHost(data), []string{onHost(data + "/member"), onHost(cmp.Or(containers[i].option("wal-dir"), data+"/member/wal"))}}
	if within(found.data, etcdDir) && slices.ContainsFunc(volumes, func(v podSpecVolume) bool { return path.Clean(v.HostPath.Path) == etcdDir }) {
		found.data = etcdDir // The pod has all of that.
	}
	return found, err
}

// option returns the value of one of etcd's flags, which may also be a variable or stand in a shell's script.
func (c container) option(name string) (value string) {
	for _, v := range c.Env {
		if v.Name == "ETCD_"+strings.ToUpper(strings.ReplaceAll(name, "-", "_")) {
			value = v.Value
		}
	}
	return cmp.Or(flagValue(slices.Concat(c.Command, c.Args), name), value)
}

// flagValue returns the last value of a flag in a list of arguments, any of which may be a line for a shell.
func flagValue(args []string, name string) (value string) {
	flag := regexp.MustCompile(`\x00--?` + name + `[=\x00]([^\x00]*)|[\s"'=]--?` + name + `[= ]+["']?([^\s"';\x00]+)`)
	for _, match := range flag.FindAllStringSubmatch("\x00"+strings.Join(args, "\x00"), -1) {
		value = match[1] + match[2]
	}
	return value
}
