"""A coded job on its workers, from the first order to the trained weights."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from hecopipe.errors import HecopipeError
from hecopipe.gradcode.decoder import make_decoder
from hecopipe.gradcode.messages import Reply, Taken
from hecopipe.link.endpoint import Endpoint
from hecopipe.pipeline.learning_rate import learning_rate
from hecopipe.scheduler.adaptation.guard import WorkerDamage
from hecopipe.scheduler.coded.course import Course, remarks
from hecopipe.scheduler.coded.crew import Crew, Hand
from hecopipe.scheduler.coded.ledger import Ledger
from hecopipe.scheduler.coded.precision import PrecisionKeeper
from hecopipe.scheduler.coded.rounds import Rounds
from hecopipe.scheduler.history import History, Trained
from hecopipe.scheduler.job import Job, StopRequested
from hecopipe.scheduler.keeping.master_keeper import MasterKeeper
from hecopipe.scheduler.link_watch import watch_links
from hecopipe.scheduler.registry import Registry
from hecopipe.scheduler.roster import gather_nodes
from hecopipe.scheduler.tasks import unless
from hecopipe.status import SCHEDULER, JobState, LinkStats
from hecopipe.threads import ComputeThread


class _WorkersFailed(HecopipeError):
    """The job cannot go on, and the scheduler still has its weights to save."""


class CodedRun:
    def __init__(
        self,
        job: Job,
        course: Course,
        registry: Registry,
        endpoint: Endpoint,
        compute: ComputeThread,
    ) -> None:
        self._job, self._course, self._compute = job, course, compute
        self._workload, self._master, spec = course.workload, course.master, course.spec
        self._rounds, self._round_numbers = Rounds(job, lambda: self._crew.seated), count(1)
        self._crew: Crew = Crew(
            job, course, registry, endpoint, compute, self._receive, self._rounds.on_news
        )
        self._decoder = make_decoder(course.scheme)
        self._census = make_decoder(course.shards.census)
        self._damage = WorkerDamage()
        self._precision = PrecisionKeeper(spec, self._master.values, self._damage)
        self._ledger = Ledger(self._crew.exchange, self._master.values, job.totals, self._damage)
        self._is_sound = True  # the weights are those of the last step that was recorded
        self._history = History(job, self._workload)
        self._keeper, self._registry = MasterKeeper(job, self._master, compute), registry

    async def run(self) -> Trained:
        job, n, registry = self._job, self._course.scheme.n, self._registry
        try:
            await self._keeper.restore(self._workload)
            idle = await gather_nodes(job, registry.grace_s, lambda: registry.idle("worker"), n)
            job.enter(JobState.LOADING, "loading the workers")
            self._crew.take_on(idle[:n])
            links = watch_links(self._links_by_sender, job.note)
            return await unless(self._run(), self._keep_workers(), links)
        except (StopRequested, _WorkersFailed):
            if not self._is_sound:
                raise
            job.enter(JobState.TRAINING, f"saving a checkpoint of step {job.status.step}")
            await self._keeper.save_now()
            raise
        finally:
            await self._crew.dismiss()
            await self._keeper.close()

    async def _keep_workers(self) -> None:
        try:
            await self._crew.keep_full()
        except HecopipeError as error:
            raise (_WorkersFailed(str(error)) if error.exit_status == 1 else error) from None

    async def _run(self) -> Trained:
        job, crew, history = self._job, self._crew, self._history
        for remark in remarks(self._course):
            job.note(remark)
        await crew.wait_until_seated()
        self._ledger.begin()
        history.begin()
        while history.is_evaluation_due or job.status.step < self._workload.steps:
            if history.is_evaluation_due:
                await self._evaluate()
            else:
                job.enter(JobState.TRAINING, "training")
                await self._train(job.status.step + 1)
        summary = self._ledger.summary(crew.holdings()) | history.summary(self._course.spec)
        summary["labels"] = self._workload.lesson.labels
        return Trained(summary, partial(self._workload.export_master, self._master))

    async def _train(self, step: int) -> None:
        spec, master, precision = self._course.spec, self._master, self._precision
        started = time.monotonic()
        targets = self._workload.tokens_in(step)
        order = replace(
            self._decoder.begin(next(self._round_numbers), step),
            targets=max(1, targets) / self._course.scheme.n,
            bits=precision.gradient_bits,
            channel_is_full=precision.decision.channel_is_full,
        )
        mix = await self._rounds.run(self._decoder, order, master.version)
        seated, reason = self._crew.seated, precision.decision.reason
        stragglers = list(dict.fromkeys(seated[s].name for s in mix.unheard if s in seated))

        couriers = filter(None, (hand.courier for hand in self._crew.hands.values()))
        sizes = [size for courier in couriers for size in courier.take_update_sizes()]
        coded = self._ledger.take_coded(sizes, master.bits, master.noise)
        precision.on_step(coded)
        lr = learning_rate(step, self._workload.steps, spec.peak_lr, spec.warmup_steps)
        self._is_sound = False
        norm = await self._compute.call(
            lambda: master.step(mix.weighted, lr, precision.weight_bits)
        )
        self._job.cadence.on_step(time.monotonic() - started)
        metrics = self._ledger.add_step(order, mix, lr, norm, coded, reason, stragglers)
        self._job.record(metrics)
        self._is_sound = True
        self._damage.on_step(step, metrics.loss, self._job.totals.evaluations[0]["loss"])
        await self._keeper.on_step()

    async def _evaluate(self) -> None:
        self._history.begin_evaluation()
        await self._compute.call(self._master.sharpen)
        order = self._census.begin(next(self._round_numbers), self._job.status.step + 1)
        mix = await self._rounds.run(
            self._census, replace(order, evaluates=True), self._master.version
        )
        loss_sum, targets, correct = (
            sum(getattr(part, name) for part in mix.news)
            for name in ("loss_sum", "targets", "correct")
        )
        classifies = bool(self._workload.lesson.labels)
        self._history.add_evaluation(loss_sum, targets, correct if classifies else None)
        self._ledger.resume()

    def _receive(self, hand: Hand, message: Taken | Reply) -> None:
        self._ledger.on_usage(hand, message.usage)
        if hand.courier is None:
            return
        if isinstance(message, Taken):
            hand.courier.on_taken()
            return
        if message.evaluates:
            self._census.accept(message)
        else:
            self._decoder.accept(message)
            self._ledger.on_reply(message)
            if trip := hand.courier.trip_of(message):
                self._precision.on_trip(trip)
        self._rounds.on_news()

    def _links_by_sender(self) -> dict[str, Sequence[LinkStats]]:
        """Not those of silent workers, which are told of as such."""
        members = [h.member for h in self._crew.hands.values() if h.member.state != "silent"]
        theirs = {m.info.name: m.info.links for m in members if m.info.epoch == m.epoch}
        return {SCHEDULER: [k for k in self._crew.exchange.stats() if k.peer in theirs], **theirs}
