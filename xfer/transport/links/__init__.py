"""The kinds of link: network sessions, split hops, carried disks and the loopback."""
