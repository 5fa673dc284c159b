"""A sample of the seeded trials. `campaign.py` says how to run them all."""

from . import campaign


class Sample(campaign.Trial):
    def test_a_dead_card(self):
        self.play("dead_card", 1)

    def test_a_card_at_60_percent(self):
        self.play("card_at_60_percent", 3)

    def test_a_smaller_mtu(self):
        self.play("smaller_mtu", 4)

    def test_a_healthy_job(self):
        self.play("healthy_job", 0)

    def test_a_late_rank_that_changes(self):
        self.play("late_rank_that_changes", 0)

    def test_a_slow_card_in_a_job(self):
        self.play("slow_card_in_a_job", 0)

    def test_a_hung_rank(self):
        self.play("hung_rank", 0)
