import { type Rename, withArrivals } from '../../collections/arrivals';
import { followChanges } from '../../collections/life-changes';
import { type Effect, MEMORY_USE } from '../../collections/placement';
import type { Translation } from '../../commands/command';
import { RENAMES } from '../../commands/command-lists';
import { normalized } from '../../commands/replies';
import { traitsOf } from '../../commands/traits';
import {
  type Mode,
  type Outcome,
  outcomeIn,
  requestFor,
  type ScriptKey,
} from '../../protocol/together/request';
import type { Bytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Shape } from '../../redis/replies';
import type { MemoryUse } from '../../redis/script';
import type { CommandWords, RawReplies } from '../../redis/transport';
import type { Places } from '../job-task';
import { withStamps } from '../scripts/script-call';
import type { Session } from '../session';
import type { Portion, StepOf } from './steps';

// The commands of a transaction that the library runs. Most share one script.

type ScriptStep<Raw> = StepOf<Raw, 'in a script'>;
type WrappedStep<Raw> = StepOf<Raw, 'wrapped'>;

/**
 * The memory use to declare for a script of these commands, which is that of the most demanding one. Redis likewise
 * refuses a whole transaction for one command that needs memory, or that writes on a replica.
 */
export function memoryUseOf(commands: readonly CommandWords[]): MemoryUse {
  const effects = commands.map(({ name }): Effect => traitsOf(name).command!.effect);
  if (effects.includes('grow')) return MEMORY_USE.grow;
  return effects.includes('shrink') ? MEMORY_USE.shrink : MEMORY_USE.read;
}

/** The results of a script's commands, in the application's form. */
export function encodedResults<Raw>(
  replies: RawReplies<Raw>,
  { results }: Outcome,
  commands: readonly { shape: Shape; finish?: Translation['finish'] }[],
): (Raw | Error)[] {
  return results.map((result, at) => {
    if (result instanceof Error) return result;
    const { shape, finish } = commands[at]!;
    return replies.encode(normalized(shape, finish ? finish(result) : result), shape);
  });
}

export class Scripts<Raw> {
  private keys = new Map<Bytes, ScriptKey>();
  /** The keys that a script has been made for. */
  private readonly used = new Set<Bytes>();
  private readonly translations = new Map<ScriptStep<Raw>, Translation>();

  constructor(
    private readonly session: Session<Raw>,
    private readonly allSteps: readonly (ScriptStep<Raw> | WrappedStep<Raw>)[],
    places: Places,
  ) {
    for (const step of allSteps) {
      for (const name of step.keys) {
        this.keys.set(name, { name, layout: places.get(name) ?? null, isUnchecked: !places.has(name) });
      }
    }
  }

  /** The stored manifests that its renames would replace, by key. */
  get manifests(): Map<Bytes, Bytes> {
    const renamedTo = [...this.keys.values()].filter(({ renames }) => renames);
    return new Map(renamedTo.map(({ name, renames }) => [name, renames!.stored]));
  }

  /** The commands as the application gave them. */
  get commands(): Arg[][] {
    return this.allSteps.flatMap((step) =>
      step.kind === 'wrapped' ? [] : [[step.request.name, ...step.args]],
    );
  }

  /** Asks Redis whatever its renames and scans need to know. It must come before `portionFor`. */
  async prepare(): Promise<void> {
    const { connection } = this.session.caller;
    const renames: Rename[] = [];
    let scans = false;
    for (const step of this.allSteps) {
      if (step.kind === 'wrapped') {
        renames.push(...step.needs.renames);
        scans ||= step.needs.scans;
        continue;
      }
      const { request, call, args, keys } = step;
      if (RENAMES.has(request.name)) renames.push([args[0]!, args[1]!]);
      if (call.translate) this.translations.set(step, await call.translate(this.keys.get(keys[0]!)!.layout));
    }
    if (renames.length === 0 && !scans) return;
    const given = [...this.keys.values()];
    const keys = await withArrivals(connection, scans ? await withStamps(connection, given) : given, renames);
    this.keys = new Map(keys.map((key) => [key.name, key]));
  }

  /**
   * As `portionFor`, for a script of the user's. Its whole text is sent, since the rest of the transaction would run
   * even after a NOSCRIPT.
   */
  portionForWrapped(step: WrappedStep<Raw>): Portion<Raw> {
    const keys = this.take(step.keys);
    return {
      steps: [step],
      commands: [step.call.outgoing('GUARDED', keys, { isWhole: true })],
      resultsFrom: async ([reply]) => [await step.call.resultOf(reply as Raw | Error, keys)],
    };
  }

  /**
   * The script that runs `steps`. Call this for each of the transaction's scripts in order, since a script is told
   * which of its keys an earlier one has used.
   */
  portionFor(steps: readonly ScriptStep<Raw>[], mode: Mode): Portion<Raw> {
    const { relay, caller } = this.session;
    const keys = this.take([...new Set(steps.flatMap((step) => step.keys))]);
    const words = steps.map(
      (step) => this.translations.get(step)?.words ?? [step.request.name, ...step.args],
    );
    const use = memoryUseOf(steps.map(({ request }) => request));
    const request = requestFor(caller.connection, { mode, use }, keys, words);
    const { name, args } = caller.connection.pieceFor(request.script, request.keys, request.args);

    const resultsFrom = async ([reply]: (Raw | Error)[]): Promise<(Raw | Error)[]> => {
      if (reply instanceof Error) return steps.map(() => reply);
      const outcome = outcomeIn(relay.replies.decode(reply!));
      if (outcome.changes.length > 0) await followChanges(caller.connection, keys, outcome.changes);
      const forms = steps.map((step) => ({
        shape: step.call.shape,
        finish: this.translations.get(step)?.finish,
      }));
      return encodedResults(relay.replies, outcome, forms);
    };
    return { steps, commands: [relay.prepare(name, args as Arg[])], resultsFrom };
  }

  /** The keys for the next script. */
  private take(names: readonly Bytes[]): ScriptKey[] {
    const keys = names.map((name) => ({ ...this.keys.get(name)!, wasUsed: this.used.has(name) }));
    for (const name of names) this.used.add(name);
    return keys;
  }
}
