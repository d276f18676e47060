"""Several agents in a run: a learner for each policy that is not frozen."""

import copy
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from maskrl.envs.make import EnvSet
from maskrl.envs.mask_detection import FirstReset, announce
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter
from maskrl.envs.multi_agent.global_state import GlobalState
from maskrl.envs.multi_agent.runner import MultiAgentEpisodeResult
from maskrl.errors import MaskRLError, SettingsError, say
from maskrl.learn.building import new_model, new_spec
from maskrl.learn.central import CentralLearner
from maskrl.learn.learner import Learner
from maskrl.learn.pool import Pool
from maskrl.learn.trainee import DEFAULT_ROLLOUT, Harvest, Setup, Trainee, episodes_row, mask_row
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.model import Arrays, under
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import ScriptedPolicy, script_for
from maskrl.policy.team import Member, Team, script_of
from maskrl.report.metrics import Metrics, by_policy
from maskrl.rollout.multi_agent_collector import Played, Rival, TeamCollector
from maskrl.rollout.players import adapt_to_env, mapping_by_spaces, spec_for_env
from maskrl.spec.spec import PolicySpec


class Squad(Trainee):
    policy: Team
    collector: TeamCollector

    def __init__(self, env_set: EnvSet, setup: Setup, seed: np.random.SeedSequence) -> None:
        if isinstance(setup.restored, Policy):
            raise SettingsError(
                f"The run trained one agent, and {env_set.name} has several. Resume it in its own "
                "environment."
            )
        self._setup, settings, code = setup, setup.settings, setup.code
        self.settings = settings
        self.policy = team = (
            Team({}, PolicyMapping(code.policies), code.frozen or ())
            if setup.restored is None
            else setup.restored
        )
        self.learners, self.is_contest = {}, settings.self_play
        self._may_be_contest = True
        self._said: set[str] = set()
        self._global_state = None if settings.critic == "own" else GlobalState(settings.critic)
        self._pool = Pool(team, settings)
        for_collector, for_pool = seed.spawn(2)
        self._rng = np.random.default_rng(for_pool)
        self.collector = TeamCollector(
            env_set, team, self._enlist, setup.callbacks, for_collector, self._global_state
        )
        self.collector.start(self._cast)
        for name in team:
            self._add_learner(name)
        team.set_seed(setup.seed)
        if self._global_state is not None and settings.critic == "central" and not setup.workers:
            sees = {"state": "env.state()", "joined": "all agents' observations"}
            say(f"the central critic sees {sees[self._global_state.kind]}.")

    def rival(self, steps: int) -> Rival | None:
        is_wanted = self._setup.settings.self_play
        return self._pool.draw(steps, self.learners, self._rng) if is_wanted else None

    def play(self, rival: Rival | None, tick: Callable[[int], None]) -> Played:
        settings = self._setup.settings
        self.collector.face(rival, settings.pool_share)
        size = DEFAULT_ROLLOUT * max(len(self.learners), 1) // max(self._setup.workers, 1)
        return self.collector.collect(settings.rollout_steps, size, tick)

    def adopt(self, name: str, member: Member) -> None:
        setup, team = self._setup, self.policy
        if name not in team._members:
            is_learnt = isinstance(member, Policy) and name not in team._frozen
            own = member._on(setup.code.device, setup.settings.fast) if is_learnt else member  # type: ignore[union-attr]
            team._members[name] = own
            self._add_learner(name)
            if is_learnt and setup.starts and setup.starts.of(name) is not None:
                self.learners[name].fine_tune()

    def harvest(self, played: Played) -> Harvest:
        rollouts, results, decisions = played
        self._notice_contest(results)
        row = episodes_row([(sum(x.returns.values()), x.length, x.metrics) for x in results])
        row |= self._returns_by_policy(results)
        row |= self._by_policy({name: mask_row(rollout) for name, rollout in rollouts.items()})
        return Harvest(rollouts, decisions, len(results), row)

    def update(self, harvest: Harvest, steps: int, rng: np.random.Generator) -> Metrics:
        rows = {}
        for name, rollout in harvest.rollouts.items():
            try:
                rows[name] = self.learners[name].update(rollout, steps, rng)
            except MaskRLError as error:
                raise error._at(f"policy {name!r}") from None
        return self._by_policy(rows)

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        pool, arrays = self._pool.saved()
        for index, learner in enumerate(self.learners.values()):
            arrays |= {f"learner.{index}.{key}": x for key, x in learner.arrays().items()}
        return {"learners": list(self.learners), "pool": pool, "contest": self.is_contest}, arrays

    def load(self, document: Mapping[str, Any], arrays: Arrays) -> None:
        for index, name in enumerate(document["learners"]):
            if name in self.learners:
                self.learners[name].load(under(f"learner.{index}", arrays))
        self._pool.load(document["pool"], arrays)
        self.is_contest |= document["contest"]

    def _cast(self, adapter: MultiAgentAdapter) -> None:
        """Settle who follows which policy, and refuse names that lead nowhere."""
        setup, team, agents = self._setup, self.policy, adapter.possible_agents()
        if setup.restored is None and setup.code.policies is None:
            team._mapping = self._roster_for(adapter)
        for name in team._frozen - team._members.keys() - set(setup.code.frozen or ()):
            raise SettingsError(
                f"The frozen player {name!r} is not in the run. Pass frozen= again."
            )
        self._has_rivals = len(agents) > 1
        if setup.settings.self_play and not self._has_rivals:
            raise SettingsError("self_play needs two or more agents in env.possible_agents.")
        declared = {team._mapping.name_of(agent) for agent in agents}
        # A function may have other names for agents that the environment does not declare.
        is_closed = bool(getattr(adapter.env, "possible_agents", None))
        if names := team._mapping.names or (declared if is_closed else ()):
            setup.code.check_names(names)
            if setup.starts is not None:
                setup.starts.check_names(names)
            for name in (setup.settings.per_policy or {}).keys() - set(names):
                raise SettingsError(f"per_policy names {name!r}. The policies are {sorted(names)}.")
            if team._frozen >= set(names):
                raise SettingsError("Every policy is frozen. Leave one to learn, or use evaluate.")

    def _roster_for(self, adapter: MultiAgentAdapter) -> PolicyMapping:
        """That of `init`, if it knows the agents."""
        agents, starts = adapter.possible_agents(), self._setup.starts
        if starts and starts.team and all(map(starts.team._mapping.find, agents)):
            return starts.team._mapping
        mapping = mapping_by_spaces(adapter)
        if len(names := mapping.names or ()) > 1:
            listed = ", ".join(sorted(names))
            say(
                "agents with the same spaces share a policy, named after the first of them: "
                f"{listed}."
            )
        return mapping

    def _enlist(self, name: str, first_reset: FirstReset) -> PolicySpec:
        setup, members = self._setup, self.policy._members
        settings, code = setup.settings.of_policy(name), setup.code.of(name)
        member = members.get(name, (code.frozen or {}).get(name))
        if name in members and name not in self.policy._frozen:
            return setup.resumed_spec(self.policy[name], settings, code.mask, first_reset)
        if isinstance(member, ScriptedPolicy):
            script_of(name, member)
            return spec_for_env(member, code.mask, first_reset)
        if isinstance(member, Policy):
            # A copy, since its owner may go on training it.
            members[name] = own = copy.deepcopy(
                adapt_to_env(member, code.mask, first_reset, code.rule)
            )
            if not isinstance(settings.on_empty_mask, str) or settings.on_empty_mask != "error":
                own._spec = own._spec.with_on_empty_mask(settings.on_empty_mask)
            return own._spec
        if member is None and setup.starts and (start := setup.starts.of(name)) is not None:
            members[name] = policy = setup.started_from(start, name, first_reset)
            if code.mask is None:
                self._say_once(name, announce(policy._spec))
            self._add_learner(name)
            self.learners[name].fine_tune()
            return policy._spec
        spec = new_spec(settings, code.mask, code.rule, first_reset, partial(self._say_once, name))
        if member is not None:
            members[name] = ScriptedPolicy(spec, script_for(member))
        else:
            seed = self._seed_of(name)
            members[name] = Policy(
                new_model(settings, code.encoder, code.device, seed, spec), None, seed
            )
            self._add_learner(name)
        return spec

    def _add_learner(self, name: str) -> None:
        if name not in self.learners and name not in self.policy._frozen:
            own = self.policy[name]._model, self._setup.settings.of_policy(name)
            self.learners[name] = (
                Learner(*own)
                if self._global_state is None
                else CentralLearner(*own, self._global_state, self._seed_of(name) + 1)
            )
            if self._setup.on_enlisted is not None:
                self._setup.on_enlisted(name)

    def _seed_of(self, name: str) -> int:
        return (self._setup.seed + zlib.crc32(name.encode())) % 2**62

    def _say_once(self, name: str, line: str) -> None:
        if line not in self._said and not self._setup.workers:
            say(f"for the policy {name!r}: {line}" if self._said else line)
        self._said.add(line)

    def _notice_contest(self, results: list[MultiAgentEpisodeResult]) -> None:
        """A game counts as zero-sum once one is decided, if all so far have summed to nothing."""
        sizes = [sum(map(abs, result.returns.values())) for result in results]
        self._may_be_contest &= self._has_rivals and all(
            abs(sum(result.returns.values())) <= 1e-6 * size
            for result, size in zip(results, sizes, strict=True)
        )
        self.is_contest |= self._may_be_contest and any(sizes)

    def _returns_by_policy(self, results: list[MultiAgentEpisodeResult]) -> Metrics:
        """The mean return of an agent that the current policy played for."""
        returns = defaultdict(list)
        for result in results:
            for agent, value in result.returns.items():
                if result.matchup is None or agent in result.matchup.learning:
                    returns[self.policy._mapping.find(agent)].append(value)
        return {f"policy/{name}/return": sum(x) / len(x) for name, x in returns.items() if name}

    def _by_policy(self, rows: Mapping[str, Metrics]) -> Metrics:
        return by_policy(rows, each_too=len(self.learners) > 1)
