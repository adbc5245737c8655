// Package manual checks the links of the Markdown pages. It has only tests.
package manual
