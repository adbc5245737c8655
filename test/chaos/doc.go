// Package chaos is a seeded campaign of failures against the built plugin, which
// reaches a simulated node through the cgo binding. It has only tests.
//
// Without settings it is short. These environment variables change it:
//
//	CHAOS_SEED    decides the moves, and which nodes reset their chips
//	CHAOS_STEPS   is the number of steps, which the nodes share
//	CHAOS_PLUGIN  is a binary to test, in place of one built from this tree
//
// A seed repeats the moves, but not how they interleave with the plugin's work.
package chaos
