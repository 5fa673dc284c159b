"""Networks that trip other libraries, with ranks started by hand."""

import subprocess

from .lab import BENCH, BYTES, NAME, Cluster, after

TWO = [1, 2]


class Networks(Cluster):
    def with_hosts_file(self, text):
        path = self.home / f"hosts{len(text)}"
        path.write_text(text)
        return path, after(f"mount --bind {path} /etc/hosts", BENCH)

    def test_decoy_interfaces_are_passed_over(self):
        self.up(3, "--decoys")
        for settings in ({}, {"NCCL_SOCKET_IFNAME": "^docker0"}):
            before = self.sent_bytes(2, "eno1")
            # Waiting for one dead address to time out would take longer.
            ends = self.by_hand([1, 2, 3], HALAY_START_TIMEOUT=4.9, **settings)
            hosts = f"{NAME}1, {NAME}2, {NAME}3"
            self.assert_reduced(ends, 3, f"3 ranks on 3 hosts ({hosts}), over tcp through eno1\n")
            self.assertGreater(self.sent_bytes(2, "eno1") - before, BYTES)

    def test_a_host_name_that_resolves_to_loopback_or_to_nothing(self):
        self.up(2)
        hosts = [1, 2, 1]
        _, on_first = self.with_hosts_file(f"127.0.1.1 {NAME}1\n")
        _, on_second = self.with_hosts_file(f"10.77.0.1   {NAME}1\n")
        commands = [on_first, on_second, on_first]
        ranks = [self.start_rank(rank, hosts, commands[rank]) for rank in range(3)]
        self.assert_reduced([self.finish(rank) for rank in ranks], 3, "over shm+tcp through eno1")

    def test_a_coordinator_whose_name_resolves_late(self):
        self.up(2)
        path, command = self.with_hosts_file("")
        ranks = [self.start_rank(rank, TWO, command) for rank in (1, 0)]
        self.assertIn("still trying", ranks[0].stderr.readline())
        path.write_text(f"10.77.0.1 {NAME}1\n")
        self.assert_reduced([self.finish(rank) for rank in ranks], 2, "through eno1")

    def test_a_rank_that_never_starts_is_named(self):
        self.up(2)
        hosts = [1, 2, 1, 2]
        ranks = [self.start_rank(rank, hosts, HALAY_START_TIMEOUT=5) for rank in (2, 1, 0)]
        self.assert_failed([self.finish(rank) for rank in ranks], "rank 3 did not arrive")

    def test_interfaces_with_unlike_names(self):
        self.up(2, "--decoys")
        self.shell(2, "ip link set eno1 down; ip link set eno1 name enp5s0")
        self.bring_up(2, "enp5s0")
        for selection in ("", "eno1,enp5s0", "10.77.0.0/24"):
            ends = self.by_hand(TWO, HALAY_IFACE=selection)
            self.assert_reduced(ends, 2, "through eno1, enp5s0")
        typo = self.finish(self.start_rank(1, TWO, HALAY_IFACE="enp5so"))
        self.assert_failed([typo], f"({NAME}2)", "HALAY_IFACE=enp5so", "enp5s0 (10.77.0.2)")

    def test_a_filter_decides_which_working_interface_carries_the_data(self):
        self.up(2, "--decoys")
        for command in ("add br1 up type bridge", "set ib1 master br1", "set ib2 master br1"):
            subprocess.run(["ip", "-n", f"{NAME}-switch", "link", *command.split()], check=True)
        for name in ("HALAY_IFACE", "OMPI_MCA_btl_tcp_if_include", "GLOO_SOCKET_IFNAME"):
            for used, spared in (("eno1", "ib0"), ("ib0", "eno1")):
                before = self.sent_bytes(1, spared)
                self.assert_reduced(self.by_hand(TWO, **{name: used}), 2, f"through {used}\n")
                self.assertLess(self.sent_bytes(1, spared) - before, BYTES / 50)

    def test_ranks_listen_only_where_the_filter_allows(self):
        self.up(2, "--decoys", "--nics", "2")

        def await_addresses(host, ports):
            """Those of the host's listeners, once it has this many ports."""
            listed = "ss -Hltn | awk '{print $4}'"
            count = f"$({listed} | sed 's/.*://' | sort -u | wc -l)"
            found = self.shell(host, f"until [ {count} = {ports} ]; do sleep 0.05; done; {listed}")
            addresses = {}
            for address, port in (line.rsplit(":", 1) for line in found.split()):
                addresses.setdefault(port == "40000", set()).add(address)
            return addresses

        def allowed(host):
            own = self.shell(host, "ip -o address show eno2 scope global").split()[3]
            return {"127.0.0.1", own.split("/")[0]}

        hosts = [1, 2, 2]
        ranks = [self.start_rank(rank, hosts, HALAY_IFACE="eno2") for rank in (0, 1)]
        self.assertEqual(await_addresses(2, 1), {False: allowed(2)})
        # The coordinator's name is for eno1, which serves for the rendezvous alone.
        rendezvous = allowed(1) | {"10.77.0.1"}
        self.assertEqual(await_addresses(1, 2), {False: allowed(1), True: rendezvous})
        ranks.append(self.start_rank(2, hosts, HALAY_IFACE="eno2"))
        self.assert_reduced([self.finish(rank) for rank in ranks], 3, "through eno2")

    def test_a_filter_that_allows_only_a_dead_interface(self):
        self.up(2, "--decoys")
        ends = self.by_hand(TWO, NCCL_SOCKET_IFNAME="ib")
        fix = "eno1 works: unset the filter or use HALAY_IFACE=eno1"
        self.assert_failed(ends, "cannot reach rank 0", "NCCL_SOCKET_IFNAME=ib", "10.78.0.1", fix)

    def test_the_address_family_is_chosen_for_each_pair(self):
        self.up(3)
        for host in (1, 2):
            self.shell(host, f"ip address add fd77::{host}/64 dev eno1 nodad")
        self.shell(3, "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6")
        self.assert_reduced(self.by_hand([1, 2, 3]), 3, "through eno1")
        for host in (1, 2):
            self.shell(host, "ip -4 address flush dev eno1")
        ends = self.by_hand(TWO, HALAY_COORDINATOR="[fd77::1]:40000")
        self.assert_reduced(ends, 2, "through eno1")

    def test_a_switch_with_a_smaller_mtu(self):
        self.up(2)
        for host in TWO:
            self.shell(host, "ip link set eno1 mtu 9000 gso_max_segs 1")
        _coordinator, guest = (self.start_rank(rank, TWO) for rank in (0, 1))
        self.assert_failed([self.finish(guest)], f"rank 1 ({NAME}2)", f"rank 0 at {NAME}1", "MTU")

    def test_a_firewall_that_admits_a_few_ports(self):
        self.up(2)
        for host in TWO:
            self.drop_input(host, "iif eno1 tcp flags == syn tcp dport != 40000-40007")
        hosts = [1] * 4 + [2] * 4
        ends = self.by_hand(hosts, HALAY_PORTS="40000-40007")
        self.assert_reduced(ends, 8, "over shm+tcp through eno1")
        self.assert_failed(self.by_hand(hosts), "eno1 10.77.0.1:", "no answer", "set HALAY_PORTS")
        ends = self.by_hand(hosts, HALAY_PORTS="40000-40002")
        self.assert_failed(ends, "every port of HALAY_PORTS=40000-40002 is taken")

    def test_a_host_that_cannot_be_dialled(self):
        self.up(3)
        self.drop_input(2, "iif eno1 tcp flags == syn")
        # Rank 8 is the parent of rank 9 in the control tree, and has links to ranks on both sides.
        hosts = [1] * 8 + [2, 3]
        self.assert_reduced(self.by_hand(hosts, HALAY_ALGO="ring"), 10, "through eno1")

    def test_two_hosts_that_can_be_dialled_only_through_a_forwarded_port(self):
        self.up(3)
        for host in (2, 3):
            self.drop_input(host, "iif eno1 tcp flags == syn ct status & dnat == 0")
        forward = "type nat hook prerouting priority -100; tcp dport 7000 redirect to 41000"
        self.shell(2, f"echo 'table ip gate {{ chain in {{ {forward}; }}; }}' | nft -f -")
        hosts = [1, 2, 3]
        self.assert_failed(self.by_hand(hosts), "cannot reach rank 1", "HALAY_ADVERTISE")
        own = [{}, {"HALAY_PORTS": 41000, "HALAY_ADVERTISE": f"{NAME}2:7000"}, {}]
        ranks = [self.start_rank(rank, hosts, **own[rank]) for rank in range(3)]
        self.assert_reduced([self.finish(rank) for rank in ranks], 3, "through eno1")

    def test_ranks_on_one_host_send_each_byte_across_the_network_once(self):
        self.up(2)
        ends = self.by_hand([1, 1, 2, 2, 2])
        rows = self.assert_reduced(ends, 5, "over shm+tcp")
        self.assertEqual(rows[-1]["algo"], "two-level")
        # The benchmark makes one checked call before the timed one.
        self.assertAlmostEqual(self.sent_bytes(1, "eno1") / BYTES, 2, delta=0.2)

    def test_shared_memory_that_is_demanded_is_not_replaced(self):
        self.up(2)
        self.assert_failed(self.by_hand(TWO, HALAY_TRANSPORT="shm"), "no memory with rank 1")
