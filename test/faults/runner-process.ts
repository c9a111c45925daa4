// Runs a split, an abort or a cleanup, and halts just before a chosen step until its parent says go. It serves one task
// after another, each on a new connection.
import './mutations';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { abortMove, cleanupKey, type OldCopy } from '../../src';
import { type CollectionType, collectionType } from '../../src/protocol/collection-types';
import * as freeing from '../../src/protocol/freeing-scripts';
import * as lifecycle from '../../src/protocol/lifecycle-scripts';
import * as sources from '../../src/protocol/source-scripts';
import * as targets from '../../src/protocol/target-scripts';
import * as drain from '../../src/protocol/together/drain-scripts';
import { leavingNoGarbage } from '../../src/redis/lua-garbage';
import { split } from '../support/data';
import { connectTo, type Site } from '../support/deployment';
import type { SubjectName } from './subjects';

export type Step =
  | 'publish'
  | 'freeze'
  | 'copy'
  | 'verify'
  | 'sums'
  | 'commit'
  | 'close'
  | 'rest'
  | 'seal'
  | 'carry back'
  | 'cleanup'
  // Those that a copy which frees its source adds.
  | 'free'
  | 'stop freeing'
  // Those of a move in place, with 'publish'. 'open' is all that comes between that and the first step.
  | 'open'
  | 'step'
  | 'turn'
  | 'end';

export interface RunnerTask {
  site: Site;
  key: string;
  subject: SubjectName;
  job: 'split' | 'abort' | 'cleanup';
  shards: number;
  together: boolean;
  oldCopy?: OldCopy;
  /** Halts before the step's first command, or before a later one if that many may pass. */
  trap?: { step: Step; passing: number };
}

function stepOfCopy(args: unknown[], type: CollectionType, stage: string): Step | undefined {
  const next = String(args.findLast((arg) => String(arg).startsWith('{"format"')));
  const isSwap = args.filter((arg) => String(arg).startsWith('{"format"')).length > 0;
  if (args[0] === lifecycle.restOnPlain.source) return 'commit';
  // Marking the gates is no step of a move.
  const isUpkeep =
    args.filter((arg) => String(arg).includes(`"phase":"${isSwap && JSON.parse(next).phase}"`)).length > 1;
  if (isSwap && !isUpkeep)
    return ({ copying: 'publish', closing: 'commit', rest: 'rest' } as const)[
      JSON.parse(next).phase as 'rest'
    ];
  const steps: [string, Step][] = [
    [sources.queryFrozen(type).source, 'freeze'],
    [leavingNoGarbage(targets.copy(type)).source, stage as Step],
    [targets.tally(type).source, 'sums'],
    [lifecycle.close.source, 'close'],
    [sources.querySealed(type).source, 'seal'],
    [leavingNoGarbage(targets.settle(type)).source, 'carry back'],
    [lifecycle.clean.source, 'cleanup'],
    [freeing.sizeOfFrozen(type).source, 'freeze'],
    [leavingNoGarbage(targets.carry(type)).source, stage === 'revert' ? 'carry back' : 'copy'],
    [leavingNoGarbage(freeing.freeFrozen(type)).source, 'free'],
    [freeing.stopFreeing(type).source, 'stop freeing'],
    [freeing.sizeOfSealed(type).source, 'seal'],
    [leavingNoGarbage(freeing.freeSealed(type)).source, 'free'],
  ];
  return steps.find(([source]) => source === args[0])?.[1];
}

function stepInPlace(args: unknown[], type: CollectionType, last: Step | undefined): Step | undefined {
  if (args[0] === drain.stepFor(type).source) return 'step';
  if (args[0] === drain.endDrain.source) return 'end';
  if (last === 'publish' || last === 'open') return 'open';
  const manifests = args.map(String).filter((arg) => arg.startsWith('{"format"'));
  const phases = manifests.map((manifest) => JSON.parse(manifest).phase);
  const [from, to] = [phases.at(-2) ?? 'rest', phases.at(-1)];
  if (from === 'rest' && (to === 'copying' || to === 'switching')) return 'publish';
  return from === 'copying' && to === 'reverting' ? 'turn' : undefined;
}

async function run({ site, key, subject, job, shards, together, oldCopy, trap }: RunnerTask) {
  const type = collectionType(subject)!;
  const redis = connectTo(site, { commandTimeout: 3000, retryStrategy: () => 20 });
  const send = redis.sendCommand.bind(redis);
  let stage = job === 'abort' ? 'revert' : 'copy';
  let last: Step | undefined;
  let passed = 0;
  let go: Promise<unknown> | undefined;
  redis.sendCommand = (command) => {
    const step = together ? stepInPlace(command.args, type, last) : stepOfCopy(command.args, type, stage);
    if (!step) return send(command);
    last = step;
    const isHalted = step === trap?.step && passed++ >= trap.passing;
    if (isHalted && !go) {
      go = once(process, 'message');
      process.send!('halted');
    }
    // The delay lets the writers' calls fall between any two steps.
    void (isHalted ? go! : sleep(2)).then(() => send(command)).catch(() => undefined);
    return command.promise;
  };

  const jobs = {
    split: () =>
      split(redis, key, shards, {
        together,
        oldCopy,
        maxWaitMs: 20_000,
        onProgress: (progress) => (stage = progress.stage),
      }),
    abort: () => abortMove(redis, key),
    cleanup: () => cleanupKey(redis, key),
  };
  try {
    await jobs[job]();
  } catch (error: any) {
    // A job that has failed may have left work under way, which must not reach into the next task.
    process.send!(`${error.code} ${error.message}`, () => process.exit());
    return;
  }
  redis.disconnect();
  process.send!('done');
}

process.on('disconnect', () => process.exit());
process.on('message', (message: RunnerTask | 'go') => {
  if (message !== 'go') void run(message);
});
process.send!('ready');
