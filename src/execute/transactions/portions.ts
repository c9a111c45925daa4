import { traitsOf } from '../../commands/traits';
import type { Expectation } from '../guards';
import type { Places } from '../job-task';
import type { Session } from '../session';
import { Scripts } from './in-scripts';
import { lostWithTheirKey, runByItself, stageAll } from './staged-calls';
import { type Portion, sharedOut, type Step, type StepOf } from './steps';
import type { Transaction } from './transaction';

/** All that goes between the MULTI and the EXEC of a transaction on sharded keys. */
export interface Contents<Raw> {
  readonly steps: readonly Step<Raw>[];
  readonly portions: readonly Portion<Raw>[];
  /** What a guard has to make sure of. Undefined if the whole transaction is one script, which checks its own keys. */
  readonly expectation: Expectation | undefined;
}

/**
 * Groups the steps into runs, each of which is sent as one portion. A command whose keys are all sharded joins the
 * last script even across other commands, since none of those can name its keys. Fewer scripts are better, because
 * Redis 7.0 lets a key expire between two scripts of a transaction.
 */
function inRuns<Raw>(steps: readonly Step<Raw>[], places: Places): Step<Raw>[][] {
  const runs: Step<Raw>[][] = [];
  let lastScript: Step<Raw>[] | undefined;
  for (const step of steps) {
    if (step.kind !== 'in a script') {
      runs.push([step]);
      if (step.kind === 'wrapped' || traitsOf(step.request.name).reach !== 'keys') lastScript = undefined;
    } else if (lastScript && (lastScript === runs.at(-1) || step.keys.every((key) => places.get(key)))) {
      lastScript.push(step);
    } else {
      lastScript = [step];
      runs.push(lastScript);
    }
  }
  return runs;
}

export async function contentsOf<Raw>(
  session: Session<Raw>,
  transaction: Transaction<Raw>,
  steps: readonly Step<Raw>[],
  places: Places,
): Promise<Contents<Raw>> {
  const inScripts = steps.filter((step) => step.kind === 'in a script');
  const scripts = new Scripts(
    session,
    steps.filter((step) => step.kind === 'in a script' || step.kind === 'wrapped'),
    places,
  );
  await scripts.prepare();
  if (inScripts.length === steps.length) {
    return { steps, portions: [scripts.portionFor(inScripts, 'TRANSACTION')], expectation: undefined };
  }

  const staged = await stageAll(
    session.relay,
    steps.filter((step) => step.kind === 'staged'),
  );
  const portions = inRuns(steps, places).map((run): Portion<Raw> => {
    const step = run[0]!;
    switch (step.kind) {
      case 'in a script':
        return scripts.portionFor(run as StepOf<Raw, 'in a script'>[], 'GUARDED');
      case 'wrapped':
        return scripts.portionForWrapped(step);
      case 'staged':
        return staged.get(step)!;
      case 'failing':
        return { steps: run, commands: [], resultsFrom: () => [step.failure] };
      case 'as it is':
        return {
          steps: run,
          commands: [step.sentAs ?? transaction.outgoingFor(step.request)],
          resultsFrom: (own) => own,
        };
    }
  });
  return {
    steps,
    portions,
    expectation: { places, manifests: scripts.manifests, inScripts: scripts.commands },
  };
}

/** One result for each of the application's commands, from those of the commands that were sent. */
export async function resultsOf<Raw>(
  { relay }: Session<Raw>,
  { steps, portions, expectation }: Contents<Raw>,
  ofCommands: (Raw | Error)[],
): Promise<(Raw | Error)[]> {
  if (!expectation) return portions[0]!.resultsFrom(ofCommands);
  const resultLists = sharedOut(ofCommands, portions);
  const lost = await lostWithTheirKey(portions, resultLists);
  const results = new Map<Step<Raw>, Raw | Error>();
  for (const [at, portion] of portions.entries()) {
    const first = portion.steps[0]!;
    const isLost = first.kind === 'staged' && lost.has(first);
    const own = isLost
      ? [await runByItself(relay.replies, first)]
      : await portion.resultsFrom(resultLists[at]!);
    portion.steps.forEach((step, place) => results.set(step, own[place] as Raw | Error));
  }
  return steps.map((step) => results.get(step) as Raw | Error);
}
