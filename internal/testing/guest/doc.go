// Package guest holds the tests that need NFS or autofs, and the script that runs
// them, with all other tests, in an emulated machine. They have the build tag guest.
package guest
