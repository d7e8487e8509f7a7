//go:build node

package node

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"math/big"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	h "github.com/teardown/teardown/internal/testing/hosttest"
)

const (
	otherPKI = "--cacert /srv/pki/ca.crt --cert /srv/pki/healthcheck-client.crt --key /srv/pki/healthcheck-client.key"
	askOther = "/node/etcd/etcdctl " + otherPKI + " --endpoints https://127.0.0.1:12379 "
)

func TestControlPlane(t *testing.T) {
	n := newNode(t, plain)
	install(t, "A kubeadm control plane", "leave-etcd")
	write(t, "/etc/kubernetes/left-etcd", "") // of an earlier life
	step(t, "the cluster starts", startCluster)

	step(t, "recipe on an uncordoned node", func(t *testing.T) {
		n.wantGuardRefusal(t, inService)
		wantMembers(t, "node", "other")
	})
	step(t, "recipe that is held up after leaving", func(t *testing.T) {
		setState(t, cordoned)
		sh(t, "reset-node --dry-run; systemd-run --unit holder --service-type exec --working-directory /srv/etcd/member sleep 1d")
		n.wantRefusal(t, "reset-node --yes", "(sleep) in holder.service")
		wantMembers(t, "other")
		sh(t, "systemctl stop holder; reset-node --dry-run")
	})
	step(t, "recipe once the API server has gone", func(t *testing.T) {
		sh(t, "rm /etc/kubernetes/kubelet-stopped") // as void as after a reboot, which starts the kubelet
		withBlockVolumes(kubeletDir, n.recipeResets)(t)
		wantNothing(t, []check{{"files left", glob(t, "/srv/etcd/member")}})
		wantText(t, read(t, "/srv/etcd/backup"), "kept")
		sh(t, askOther+"member add node --peer-urls http://127.0.0.1:2380") // which a stale member would forbid
	})
}

func startCluster(t *testing.T) {
	writeCertificate(t, "/etc/kubernetes/pki/etcd", "/srv/pki")
	write(t, "/run/control-plane", "")
	write(t, "/srv/etcd/backup", "kept")
	join(t)
	write(t, "/etc/kubernetes/manifests/etcd.yaml", read(t, "pods/member.yaml"))
	sh(t, `systemctl start kubelet
		systemd-run --unit other /node/etcd/etcd --name other --data-dir /srv/other \
			--listen-client-urls https://127.0.0.1:12379 --advertise-client-urls https://127.0.0.1:12379 \
			--listen-peer-urls http://127.0.0.1:12380 --initial-advertise-peer-urls http://127.0.0.1:12380 \
			--initial-cluster node=http://127.0.0.1:2380,other=http://127.0.0.1:12380 --client-cert-auth \
			--trusted-ca-file /srv/pki/ca.crt --cert-file /srv/pki/healthcheck-client.crt --key-file /srv/pki/healthcheck-client.key`)
	awaitRunning(t, 1)
	await(t, "both members to be healthy", func() bool {
		output, status := try(t, askOther+"endpoint health --cluster")
		return status == 0 && strings.Count(output, "is healthy") == 2
	})
	time.Sleep(6 * time.Second) // etcd lets no member leave until all have been connected for 5 seconds
}

func wantMembers(t *testing.T, want ...string) {
	t.Helper()
	if got := strings.Fields(sh(t, askOther+"member list | awk -F ', ' '{ print $3 }' | sort")); !slices.Equal(got, want) {
		t.Errorf("the members are %q, want %q", got, want)
	}
}

// writeCertificate makes one that serves as the authority, the servers' and the client's.
func writeCertificate(t *testing.T, dirs ...string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	h.Must(t, err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: "etcd"}, NotAfter: time.Now().AddDate(1, 0, 0),
		IsCA: true, BasicConstraintsValid: true, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	certificate, certificateErr := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	secret, secretErr := x509.MarshalECPrivateKey(key)
	h.Must(t, errors.Join(certificateErr, secretErr))
	for _, dir := range dirs {
		for _, name := range []string{"/ca.crt", "/healthcheck-client.crt"} {
			write(t, dir+name, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})))
		}
		write(t, dir+"/healthcheck-client.key", string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: secret})))
	}
}
