"""`halay info` on a host whose interfaces are known."""

import json

from .lab import BENCH, Cluster

INFO = [BENCH[0], "info"]


class Info(Cluster):
    def info(self, status=0, **settings):
        text, end = (
            self.finish(self.start(1, INFO + flags, **settings)) for flags in ([], ["--json"])
        )
        self.assertEqual((text.status, end.status), (status, status), end)
        self.assertNotIn("sesame", repr([text, end]))
        report = json.loads(end.stdout)
        lists = ("interfaces", "filters", "libraries", "settings")
        rows = {row["name"]: row for kind in lists for row in report[kind]}
        for row in rows.values():
            self.assertIn(row["why"], text.stdout)
        return report, rows

    def test_each_interface_and_filter_has_its_reason(self):
        self.up(1, "--decoys", "--nics", "2")
        self.shell(1, "ip link set eno2 down")
        report, rows = self.info(NCCL_SOCKET_IFNAME="^ib", GLOO_SOCKET_IFNAME="ib0")
        taken = [row["name"] for row in report["interfaces"] if row["taken"]]
        self.assertEqual(taken, ["eno1", "docker0"])
        self.assertEqual(rows["eno1"]["value"], "10.77.0.1/24, 10000 Mbit/s, MTU 1500")
        self.assertEqual(rows["ib0"]["why"], "barred by NCCL_SOCKET_IFNAME=^ib")
        self.assertEqual(rows["eno2"]["why"], "it is down")
        self.assertIn("loopback", rows["lo"]["why"])
        self.assertTrue(rows["NCCL_SOCKET_IFNAME"]["taken"])
        self.assertIn("NCCL_SOCKET_IFNAME=^ib wins", rows["GLOO_SOCKET_IFNAME"]["why"])

    def test_libraries_are_found_or_the_cause_is_given(self):
        self.up(1)
        (self.home / "libmpi.so.12").touch()
        _, rows = self.info(LD_LIBRARY_PATH=self.home)
        self.assertRegex(rows["libmpi.so.40"]["value"], r"^/.*/libmpi\.so\.40")
        self.assertFalse(rows["libmpi.so.12"]["taken"])
        self.assertIn("file too short", rows["libmpi.so.12"]["why"])

    def test_every_problem_is_listed_and_the_secret_is_not(self):
        self.up(1)
        secrets = {"HALAY_SECRET": "sesame", "HALAY_SECERT": "sesame", "HALAY_COURIER": "sesame"}
        report, rows = self.info(1, HALAY_IFACE="en01", HALAY_ALGO="rign", **secrets)
        self.assertRegex(" ".join(report["problems"]), "HALAY_IFACE=en01.*eno1.*HALAY_ALGO.*ring")
        self.assertIn("did you mean HALAY_SECRET?", rows["HALAY_SECERT"]["why"])
        self.assertEqual(rows["HALAY_PEER_TIMEOUT"]["value"], "30")
