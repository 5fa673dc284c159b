"""Hosts with two network cards, judged by the cards' own counters."""

from .lab import BENCH, BYTES, NAME, Cluster, bench

TWO = [1, 2]
CARDS = ("eno1", "eno2")


class Striping(Cluster):
    def shares(self, hosts, said, command=BENCH, **settings):
        """Runs a job, and returns the part of host 2's bytes that each card sent."""
        before = [self.sent_bytes(2, card) for card in CARDS]
        self.ends = self.by_hand(hosts, command, **settings)
        self.assert_reduced(self.ends, len(hosts), f"through {said}\n")
        sent = [self.sent_bytes(2, card) - start for card, start in zip(CARDS, before, strict=True)]
        return [part / sum(sent) for part in sent]

    def test_large_transfers_take_both_cards_and_small_ones_the_first(self):
        self.up(4, "--nics", "2", "--decoys")
        for hosts in ([1, 2, 3, 4], [1, 1, 2, 2]):
            self.assertGreater(min(self.shares(hosts, "eno1, eno2")), 0.15)
        self.assertGreater(self.shares(TWO, "eno1, eno2", bench("8,64K", 200))[0], 0.99)

    def test_a_filter_on_one_host_keeps_both_off_a_card(self):
        self.up(2, "--nics", "2")
        for filtered in (0, 1):
            own = [{"HALAY_IFACE": "^eno2"} if rank == filtered else {} for rank in (0, 1)]
            ranks = [self.start_rank(rank, TWO, **own[rank]) for rank in (0, 1)]
            self.assert_reduced([self.finish(rank) for rank in ranks], 2, "through eno1\n")
        self.assertLess(sum(self.sent_bytes(host, "eno2") for host in TWO), BYTES / 100)

    def test_a_slow_card_is_soon_left_alone(self):
        self.up(2, "--nics", "2")
        for slow, fast in ((0, 1), (1, 0)):
            limit = "root tbf rate 20mbit burst 32kb latency 400ms"
            self.shell(2, f"tc qdisc add dev {CARDS[slow]} {limit}")
            self.assertGreater(self.shares(TWO, "eno1, eno2", bench("8,64M", 4))[fast], 0.9)
            self.shell(2, f"tc qdisc delete dev {CARDS[slow]} root")

    def test_a_card_that_drops_large_packets_is_left_out_with_a_warning(self):
        self.up(2, "--nics", "2")
        for host in TWO:
            self.shell(host, "ip link set eno2 mtu 9000 gso_max_segs 1")
        self.assertGreater(self.shares(TWO, "eno1")[0], 0.95)
        warning = f"does without eno2 to rank 0 ({NAME}1): small packets pass"
        self.assertEqual(self.ends[1].stderr.count(warning), 1)

    def test_a_host_that_cannot_be_dialled_stripes_too(self):
        self.up(3, "--nics", "2")
        self.drop_input(2, "tcp flags == syn")
        self.assertGreater(min(self.shares([1, 2, 3], "eno1, eno2")), 0.15)

    def test_several_connections_on_one_card(self):
        self.up(2)
        counts = []
        for streams in ("auto", 4):
            endless = bench(",".join(["4M"] * 1000))
            ranks = [self.start_rank(r, TWO, endless, HALAY_TCP_STREAMS=streams) for r in (0, 1)]
            self.assertIn('"wrong":0', ranks[0].stdout.readline())
            sockets = self.shell(2, "ss --tcp --info").split()
            sent = [int(word.split(":")[1]) for word in sockets if word.startswith("bytes_sent:")]
            counts.append(sum(count > BYTES / 8 for count in sent))
            ranks[0].kill()
            self.assert_failed([self.finish(ranks[1])], "rank 0")
        self.assertEqual(counts, [1, 4])
