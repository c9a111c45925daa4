import type { Expectation } from '../guards';
import type { Places } from '../job-task';
import type { Session } from '../session';
import { Scripts } from './in-scripts';
import { lostWithTheirKey, runByItself, stageAll } from './staged-calls';
import { type Portion, sharedOut, type Step, type StepOf } from './steps';
import type { Transaction } from './transaction';

/** All that goes between the MULTI and the EXEC of a transaction on sharded keys. */
export interface Contents<Raw> {
  readonly portions: readonly Portion<Raw>[];
  /** What a guard has to make sure of. Undefined if all is one script, which does that itself. */
  readonly expectation: Expectation | undefined;
}

/** The steps in runs: those in a script that follow each other, and each other step by itself. */
function inRuns<Raw>(steps: readonly Step<Raw>[]): Step<Raw>[][] {
  const runs: Step<Raw>[][] = [];
  for (const step of steps) {
    const last = runs.at(-1);
    if (step.kind === 'in a script' && last?.[0]!.kind === 'in a script') last.push(step);
    else runs.push([step]);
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
  const scripts = new Scripts(session, inScripts, places);
  await scripts.prepare();
  if (inScripts.length === steps.length) {
    return { portions: [scripts.portionFor(inScripts, 'TRANSACTION')], expectation: undefined };
  }

  const staged = await stageAll(
    session.relay,
    steps.filter((step) => step.kind === 'staged'),
  );
  const portions = inRuns(steps).map((run): Portion<Raw> => {
    const step = run[0]!;
    switch (step.kind) {
      case 'in a script':
        return scripts.portionFor(run as StepOf<Raw, 'in a script'>[], 'GUARDED');
      case 'staged':
        return staged.get(step)!;
      case 'failing':
        return { steps: run, commands: [], resultsFrom: () => [step.failure] };
      case 'as it is':
        return { steps: run, commands: [transaction.outgoingFor(step.request)], resultsFrom: (own) => own };
    }
  });
  return { portions, expectation: { places, manifests: scripts.manifests, inScripts: scripts.commands } };
}

/** One result for each of the application's commands, from those of the commands that were sent. */
export async function resultsOf<Raw>(
  { relay }: Session<Raw>,
  { portions, expectation }: Contents<Raw>,
  ofCommands: (Raw | Error)[],
): Promise<(Raw | Error)[]> {
  if (!expectation) return portions[0]!.resultsFrom(ofCommands);
  const resultLists = sharedOut(ofCommands, portions);
  const lost = await lostWithTheirKey(portions, resultLists);
  const results: (Raw | Error)[][] = [];
  for (const [at, portion] of portions.entries()) {
    const step = portion.steps[0]!;
    const isLost = step.kind === 'staged' && lost.has(step);
    results.push(
      isLost ? [await runByItself(relay.replies, step)] : await portion.resultsFrom(resultLists[at]!),
    );
  }
  return ([] as (Raw | Error)[]).concat(...results);
}
