"""Making a run's policies from what its environment shows, as their agents appear."""

import copy
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from maskrl.envs.mask_detection import FirstReset, describe_detection, find_mask, with_joint_masks
from maskrl.envs.multi_agent.adapters import MultiAgentAdapter
from maskrl.envs.step_values import is_in_step
from maskrl.errors import SettingsError, say
from maskrl.policy.group import SINGLE_AGENT, Member, PolicyGroup, script_of, spec_of
from maskrl.policy.mapping import PolicyMapping
from maskrl.policy.policy import Policy
from maskrl.policy.scripted import ScriptedPolicy, script_for
from maskrl.rollout.players import adapt_to_env, copy_for_env, mapping_by_spaces, spec_for_env
from maskrl.spec.doubt import Doubt, warn_of
from maskrl.spec.rules import as_rules
from maskrl.spec.spec import PolicySpec
from maskrl.training.factory.base import PolicyFactory, check_structure, new_spec
from maskrl.training.settings import OnlineSettings


class EnvPolicyFactory(PolicyFactory):
    """The factory that a collector asks for a policy when the first agent to follow it appears."""

    settings: OnlineSettings

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.has_several_agents = False
        """Whether the environment declares two agents or more."""
        self._is_quiet = False
        self._said: set[str] = set()
        self.doubts: dict[str, Doubt] = {}
        """The first of each kind. A worker's copy only keeps them, for the trainer to warn of."""

    def seed_of(self, name: str) -> int:
        """Return a policy's seed. In a team it leaves room below PyTorch's limit for others."""
        seed = super().seed_of(name)
        return seed if name == SINGLE_AGENT else seed % 2**62

    def check_env_kind(self, env_name: str, is_multi_agent: bool) -> None:
        """Refuse the arguments, or a resumed run, that are for another number of agents."""
        if not is_multi_agent:
            self._check_one_agent(env_name)
        if self.is_resumed and self.group.is_team != is_multi_agent:
            trained, has = ("one agent", "several") if is_multi_agent else ("several agents", "one")
            raise SettingsError(
                f"The run trained {trained}, and {env_name} has {has}. Resume it in its own "
                "environment."
            )

    def map_agents(self, adapter: MultiAgentAdapter) -> None:
        """Settle who follows which policy, and refuse names that lead nowhere."""
        group = self.group
        agents = adapter.possible_agents()
        if not self.is_resumed:
            group.mapping = self._new_mapping(adapter)
        missing = group.frozen - group.members.keys() - set(self.code.frozen or ())
        if missing:
            raise SettingsError(
                f"The frozen player {min(missing)!r} is not in the run. Pass frozen= again."
            )
        self.has_several_agents = len(agents) > 1
        if self.settings.plays_itself and not self.has_several_agents:
            raise SettingsError("self_play needs two or more agents in env.possible_agents.")

        declared_names = {group.mapping.name_of(agent) for agent in agents}
        # A function may have other names for agents that the environment does not declare.
        declares_all = bool(getattr(adapter.env, "possible_agents", None))
        names: Collection[str] = group.mapping.names or (declared_names if declares_all else ())
        if names:
            self._check_names(names)
            if group.frozen >= set(names):
                raise SettingsError("Every policy is frozen. Leave one to learn, or use evaluate.")

    def spec_for(self, name: str, first_reset: FirstReset) -> PolicySpec:
        """See to it that `group` has this member, and give the spec that its agents are read by."""
        spec = self._add_member(name, first_reset)
        first_reset.watch(spec, first_reset, partial(self._doubt_about, name))
        return spec

    def warn_once(self, doubt: Doubt) -> None:
        """Warn of a doubt, unless this run has had one of its kind."""
        if doubt.kind not in self.doubts:
            self.doubts[doubt.kind] = doubt
            if not self._is_quiet:
                warn_of(doubt)

    def _doubt_about(self, name: str, doubt: Doubt) -> None:
        if doubt.kind == "padded rows" and self.settings.for_policy(name).joint_mask:
            return  # It was given for weights from `init=`, whose spec does not have it.
        if doubt.kind == "duration" and (self.gamma_of(name) == 1 or name in self.group.frozen):
            return
        if len(self.group.mapping.names or ()) > 1:
            doubt = doubt._replace(cause=f"For the policy {name!r}: {doubt.cause}")
        self.warn_once(doubt)

    def _add_member(self, name: str, first_reset: FirstReset) -> PolicySpec:
        members = self.group.members
        if name in self.group.frozen:
            return self._add_frozen(name, first_reset)
        if name in members:
            self._fit_restored(name, first_reset)
        elif (start := self._start_of(name)) is not None:
            members[name] = self._adopt_start(name, self._copy_initial(name, start, first_reset))
        else:
            members[name] = self._new_policy(name, self._new_spec(name, first_reset))
        return spec_of(members[name])

    def for_worker(self) -> "EnvPolicyFactory":
        """Make a copy that holds the policies as they are now, on the CPU, and says nothing."""
        members = {name: self._moved(x, "cpu") for name, x in self.group.members.items()}
        other = copy.copy(self)
        other.group = PolicyGroup(members, self.group.mapping, self.group.frozen)
        other.code = replace(self.code, device="cpu")
        other.is_resumed = True
        other._is_quiet = True
        other.doubts = {}
        return other

    def adopt(self, name: str, member: Member) -> None:
        """Take on a member that a worker's copy has made."""
        if name in self.group.members:
            return
        is_frozen = name in self.group.frozen
        self.group.members[name] = member if is_frozen else self._moved(member, self.code.device)

    def _moved(self, member: Member, device: Any) -> Member:
        if isinstance(member, ScriptedPolicy):
            return member
        return Policy(member._model.copy_to(device, self.settings.fast))

    def _new_mapping(self, adapter: MultiAgentAdapter) -> PolicyMapping:
        """Follow `policies=`; else the team in `init=` if it knows the agents; else the spaces."""
        if self.code.policies is not None:
            return PolicyMapping(self.code.policies)
        inherited = self.initial.mapping
        if inherited is not None and all(map(inherited.find, adapter.possible_agents())):
            return inherited
        mapping = mapping_by_spaces(adapter)
        names = sorted(mapping.names or ())
        if len(names) > 1:
            say(
                "agents with the same spaces share a policy, named after the first of them: "
                f"{', '.join(names)}."
            )
        return mapping

    def _new_spec(self, name: str, first_reset: FirstReset) -> PolicySpec:
        settings = self.settings.for_policy(name)
        code = self.code.for_policy(name)
        spec = new_spec(
            settings,
            first_reset.observation_space,
            first_reset.action_space,
            find_mask(code.mask, first_reset, settings.binary_mask),
            as_rules(code.rule),
        )
        spec = with_joint_masks(spec, first_reset, trained=False)
        if code.mask is None:
            self._say_once(name, describe_detection(spec, first_reset))
        check_structure(settings, spec, partial(self._say_once, name))
        return spec

    def _fit_restored(self, name: str, first_reset: FirstReset) -> None:
        policy = self.group.policies()[name]
        spec = spec_for_env(policy, self.code.for_policy(name).mask, first_reset)
        policy._model.set_spec(self._with_given_settings(name, spec))

    def _copy_initial(self, name: str, start: Policy, first_reset: FirstReset) -> Policy:
        code = self.code.for_policy(name)
        policy = copy_for_env(
            start, code.mask, first_reset, code.rule, device=code.device, fast=self.settings.fast
        )
        model = policy._model
        model.set_spec(self._with_given_settings(name, model.spec))
        if code.mask is None:
            self._say_once(name, describe_detection(model.spec, first_reset))
        return policy

    def _with_given_settings(self, name: str, spec: PolicySpec) -> PolicySpec:
        spec = super()._with_given_settings(name, spec)
        duration = spec.structure.duration
        if duration is not None and not is_in_step(duration):
            raise SettingsError(
                f"The policy has learnt with the time of each step, from the log's {duration!r}. "
                'Say where the environment has it, as in duration="info.dt", or pass duration=None.'
            )
        return spec

    def _add_frozen(self, name: str, first_reset: FirstReset) -> PolicySpec:
        code = self.code.for_policy(name)
        members = self.group.members
        player = members.get(name, (code.frozen or {}).get(name))
        if isinstance(player, ScriptedPolicy):
            script_of(name, player)  # Raises if it is a controller that was not passed again.
            return spec_for_env(player, code.mask, first_reset)
        if not isinstance(player, Policy):
            spec = self._new_spec(name, first_reset)
            members[name] = ScriptedPolicy(spec, script_for(player))
            return spec

        # A copy, since its owner may go on training it.
        model = copy.deepcopy(adapt_to_env(player, code.mask, first_reset, code.rule)._model)
        on_empty_mask = self.settings.for_policy(name).on_empty_mask
        if not (isinstance(on_empty_mask, str) and on_empty_mask == "error"):
            model.set_spec(model.spec.with_on_empty_mask(on_empty_mask))
        members[name] = Policy(model)
        return model.spec

    def _say_once(self, name: str, line: str) -> None:
        """Tell the user what was found. In a team, each line after the first names its policy."""
        if line in self._said or self._is_quiet:
            return
        names_policy = name != SINGLE_AGENT and self._said
        say(f"for the policy {name!r}: {line}" if names_policy else line)
        self._said.add(line)
