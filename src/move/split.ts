import { onlyKnownOptions, optionalBoolean } from '../arguments';
import { hasCode, KeyshardError } from '../errors';
import { wrongType } from '../layout/kinds';
import { destination, type Generation, hasEnded, mentions } from '../layout/manifest';
import { type Layout, StoredKey } from '../layout/stored-key';
import { checkPaceOptions, Pacer, stopOn } from '../pacing/pacer';
import { type CollectionType, collectionType } from '../protocol/collection-types';
import { beginDrain } from '../protocol/drain';
import { beginFreeing } from '../protocol/freeing';
import { confirmLeftovers } from '../protocol/leftovers';
import { publish, revertId } from '../protocol/transitions';
import { toName } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import { explain, isReplyError } from '../redis/failures';
import { libraryOf, warningAbout } from './plan/libraries';
import {
  checkOldCopy,
  checkShardCount,
  generationFor,
  type Goal,
  type MoveRequest,
  planMove,
  type SplitPlan,
  typeOfLayout,
} from './plan/plan';
import { checkNotRebalancing, explainDenial, moveRefused } from './plan/preflight';
import { tryOnScratchKey } from './plan/trial';
import { watchedKey } from './rehearsal/direct-calls';
import { refuseCallers, rehearsalMs, type RehearsalOptions, rehearse } from './rehearsal/rehearse';
import { finishUnderNewNames } from './runner/renamed';
import { type Decision, Runner, type RunnerOptions } from './runner/runner';

export interface SplitOptions extends Goal, RunnerOptions, RehearsalOptions {
  /** @internal A migration's type. The key may have been replaced since it was chosen. */
  onlyType?: CollectionType;
  /** @internal See MoveRequest. */
  isOfItsKind?: MoveRequest['isOfItsKind'];
}

export interface SplitResult {
  /** The new name, if the key was renamed during a move in place. */
  key: string | Buffer;
  shards: number;
  /** False if there was nothing to do. */
  moved: boolean;
  /** Old copies that `cleanupKey` would free. */
  copiesAwaitingCleanup: number;
}

const OPTIONS = [
  'shards',
  'together',
  'oldCopy',
  'cache',
  'rate',
  'maxWaitMs',
  'allowDirectCalls',
  'rehearseMs',
  'signal',
  'onProgress',
  'onNotice',
];

function checkOptions(options: SplitOptions): void {
  onlyKnownOptions('A split', options, OPTIONS);
  checkShardCount(options.shards);
  optionalBoolean('together', options.together);
  checkOldCopy(options.oldCopy);
  checkPaceOptions(options);
  rehearsalMs(options);
}

/** What `splitKey` would do. It rehearses, tries a move on a scratch key, changes no data, and throws if the move would be refused. */
export async function planSplit(
  client: RedisClient,
  key: string | Buffer,
  options: SplitOptions,
): Promise<SplitPlan> {
  checkOptions(options);
  const stored = StoredKey.of(client, key);
  const plan = await planStoredKey(stored, options).catch((error: unknown) =>
    withOwnersRemedy(stored, error),
  );
  const library = raisesFence(plan) ? await libraryOf(stored.connection, stored.name) : undefined;
  if (library) plan.notices.push(warningAbout(stored.name, library));
  const rehearsedPlan = await rehearsed(stored, plan, options);
  await tryPlan(stored, plan);
  return rehearsedPlan;
}

/** Throws `error` again. For a library's key of a type that cannot be split, only that library has a safe remedy. */
async function withOwnersRemedy(key: StoredKey, error: unknown): Promise<never> {
  const library = hasCode(error, 'WRONG_TYPE') ? await libraryOf(key.connection, key.name) : undefined;
  if (!library) throw error;
  throw new KeyshardError(
    'WRONG_TYPE',
    `${key.label} is ${library.name}'s, and cannot be split. ${library.remedy}`,
  );
}

/** For a dry run: the trial with which the move itself would begin. */
export async function tryPlan(key: StoredKey, plan: SplitPlan): Promise<void> {
  if (plan.action === 'move') await tryOnScratchKey(key, collectionType(plan.type)!, plan);
}

/**
 * Whether the plan puts a fence in place of a plain key. Only such a plan needs a rehearsal, since only it breaks code
 * that calls the key directly. On a key that is sharded already, such code is failing already.
 */
export function raisesFence({ action, fromShards, shards }: SplitPlan): boolean {
  return (action === 'move' || action === 'create') && fromShards === 1 && shards > 1;
}

/** Rehearses the plan if it needs that, and adds what was seen. It throws if the move would break a caller. */
async function rehearsed(key: StoredKey, plan: SplitPlan, options: RehearsalOptions): Promise<SplitPlan> {
  const ms = rehearsalMs(options);
  if (ms === 0 || !raisesFence(plan)) return plan;
  const rehearsals = await rehearse(key.connection, [watchedKey(key, plan.type, plan)], ms, options.signal);
  const rehearsal = rehearsals[0]!;
  refuseCallers(rehearsal);
  return { ...plan, rehearsedMs: rehearsal.ms, notices: [...plan.notices, ...rehearsal.notices] };
}

/** As `planMove`. What it has to read of the key, it reads at a pace that leaves the server room. */
function planAtAPace(layout: Layout, options: MoveRequest & RunnerOptions): Promise<SplitPlan> {
  const pacer = new Pacer(layout.key.connection, { onlyReads: true });
  const checkpoint = stopOn(options.signal, 'Nothing was changed.');
  return planMove(layout, options, () => pacer.untilDue(0, checkpoint));
}

export async function planStoredKey(key: StoredKey, goal: MoveRequest): Promise<SplitPlan> {
  try {
    // In an open slot, even loading the layout would wait.
    await checkNotRebalancing(key, { onlyOwn: true });
    return await planAtAPace(await key.load(), goal);
  } catch (error) {
    throw explain(explainDenial(key, error), key.name, 'read');
  }
}

function rethrowIfMoveRefused(error: unknown): void {
  if (hasCode(error, 'MOVE_REFUSED')) throw error;
}

/** Moves a live hash, set or sorted set to `shards` shards, or resumes that move. */
export async function splitKey(
  client: RedisClient,
  key: string | Buffer,
  options: SplitOptions,
): Promise<SplitResult> {
  checkOptions(options);
  const stored = StoredKey.of(client, key);
  // Only an open slot stops the split here. If the check itself fails, the runner meets that failure too, and deals with it.
  await checkNotRebalancing(stored, { onlyOwn: true }).catch(rethrowIfMoveRefused);
  return new Split(stored, options).run();
}

/** One run of a split. It publishes at most one move, or joins one, and follows only that. */
export class Split {
  private readonly runner: Runner;
  /** The id of the target generation of the move that this run follows, once it has one. */
  private moveId: string | undefined;
  private hasRehearsed: boolean;
  /** The moves that this run has tried to publish. One whose reply was lost may have been applied. */
  private readonly attemptedIds: string[] = [];

  constructor(
    private readonly key: StoredKey,
    private readonly options: SplitOptions,
    /** A plan from a moment ago. It saves planning again, if the key still has that layout. */
    private known?: { plan: SplitPlan; layout: Layout },
  ) {
    this.runner = new Runner(key, options);
    this.hasRehearsed = rehearsalMs(options) === 0;
  }

  async run(): Promise<SplitResult> {
    try {
      return await this.runner.drive((layout) => this.decide(layout));
    } catch (error) {
      // A denial is reported as "was not moved", which is true only before the move has begun.
      const failure = this.moveId ? error : explainDenial(this.key, error);
      throw explain(failure, this.key.name, 'read');
    }
  }

  private async decide(layout: Layout): Promise<Decision<SplitResult>> {
    const { manifest } = layout;
    this.moveId ??= this.attemptedIds.find((id) => mentions(manifest, id) || hasEnded(manifest, id));
    if (this.moveId) return this.follow(layout, this.moveId);
    if (manifest.phase === 'reverting' || manifest.phase === 'closing') return 'advance';

    // This throws if a move is under way with other settings.
    const plan = await this.planFor(layout);
    if (manifest.phase === 'copying') {
      const mustBeginFreeing = plan.oldCopy === 'free' && !manifest.drains && !manifest.frees;
      if (mustBeginFreeing) await beginFreeing(layout, manifest);
      else this.moveId = manifest.target.id;
    } else if (plan.action === 'none') {
      return this.done(layout, { moved: false });
    } else if (manifest.unconfirmed.length > 0) {
      // A move must not start from shards that a failover could take back to their old names.
      await confirmLeftovers(layout);
    } else if (raisesFence(plan) && !this.hasRehearsed) {
      this.known = { layout, plan: await rehearsed(this.key, plan, this.options) };
      this.hasRehearsed = true;
    } else {
      await this.begin(layout, destination(manifest), plan);
    }
    return 'look again';
  }

  private async planFor(layout: Layout): Promise<SplitPlan> {
    const { known } = this;
    this.known = undefined;
    return known?.layout.stored === layout.stored ? known.plan : planAtAPace(layout, this.options);
  }

  /** Makes the last checks, and publishes the move. */
  private async begin(layout: Layout, home: Generation | null, plan: SplitPlan): Promise<void> {
    const { key } = this;
    const { onlyType } = this.options;
    for (const notice of plan.notices) this.runner.noticeOnce(notice);
    const type = typeOfLayout(layout);
    if (onlyType && type !== onlyType) throw wrongType(key.name, type.name, onlyType.noun);
    await tryOnScratchKey(key, type, plan);

    const target = generationFor(plan);
    this.attemptedIds.push(target.id);
    this.runner.plannedElements = plan.forecast?.elements ?? 0;
    try {
      const frees = plan.oldCopy === 'free' ? true : undefined;
      const begin = plan.inPlace ? beginDrain : publish;
      const { cache, fieldTtls } = plan;
      const isPublished = await begin(layout, home, { type, target, cache, fieldTtls, frees });
      if (isPublished) this.moveId = target.id;
    } catch (error) {
      if (!isReplyError(error, 'OOM')) throw error;
      throw moveRefused(key, "the server's memory is full. Free some, or raise maxmemory.");
    }
  }

  /** Advances the move while it is under way, and then tells from the manifest how it ended. */
  private async follow(layout: Layout, moveId: string): Promise<Decision<SplitResult>> {
    const { key, manifest } = layout;
    const moveAndItsAbort = [moveId, revertId(moveId)];
    const isUnderWay = manifest.phase !== 'rest' && moveAndItsAbort.includes(destination(manifest)!.id);
    if (isUnderWay) return 'advance';
    const renamed = await finishUnderNewNames(key, { options: this.options });
    if (mentions(manifest, revertId(moveId))) throw this.abortOf(layout);
    if (moveAndItsAbort.some((id) => hasEnded(manifest, id))) {
      if (renamed?.wasAborted) throw this.abortOf(renamed.layout);
      if (renamed) return this.done(renamed.layout, { moved: true });
      throw new KeyshardError(
        'KEY_NOT_FOUND',
        `${key.label} was deleted, renamed, expired or evicted during its move, so this run has nothing left to move. ` +
          `A raw DEL can be undone by ${key.command('repair', '--restore')}.`,
      );
    }
    if (mentions(manifest, moveId)) return this.done(layout, { moved: true });
    throw new KeyshardError(
      'MOVE_STOPPED',
      `Redis has lost the move of ${key.label}, as after a failover, a flush or an eviction. Run ${key.command('repair')}, then split it again.`,
    );
  }

  private abortOf({ key, manifest }: Layout): KeyshardError {
    const { directCallers } = this.runner;
    const why =
      directCallers === undefined
        ? ''
        : `, because calls on the key were failing: ${directCallers} Then split it again`;
    const cleanup = manifest.retired.length > 0 ? `; ${key.command('cleanup')} frees the partial copy` : '';
    return new KeyshardError(
      'MOVE_ABORTED',
      `The move of ${key.label} was aborted${why}. It has its old layout and every write${cleanup}.`,
    );
  }

  private done({ key, manifest }: Layout, { moved }: { moved: boolean }): Decision<SplitResult> {
    const shards = destination(manifest)?.shards ?? 1;
    return {
      result: { key: toName(key.name), shards, moved, copiesAwaitingCleanup: manifest.retired.length },
    };
  }
}
