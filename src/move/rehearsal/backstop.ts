import type { Connection } from '../../redis/connection';
import { monitor, type SeenCommand } from '../../redis/monitor';
import { type Info, type Primary, readInfo } from '../../redis/nodes';
import { type DirectCaller, DirectCalls, type Watched } from './direct-calls';
import { nodesOf } from './rehearse';

const POLL_MS = 200;
/** A look is a short run of MONITOR. It ends at the first of these limits. */
const LOOK = { ms: 1200, commands: 20_000, bytes: 10_000_000 };
/** The pause between looks doubles while they find nothing, up to this. */
const MAX_PAUSE_MS = 30_000;
/** So many failed calls within the window abort a move. Calls that come in a burst count as one. */
const CALLS_THAT_ABORT = 3;
const WINDOW_MS = 60_000;
const BURST_MS = 500;
/** A move may end once it has been watched for this long, and for longer after a failed call. */
const QUIET_MS = 2000;
const QUIET_MS_AFTER_A_CALL = 5000;

/**
 * Notices code whose calls fail on a key once it has been changed. A rise in the server's count of WRONGTYPE errors is
 * a reason to look, for a moment, at whose commands they are.
 */
export class Backstop {
  /** The callers that were found by the last look that found any. */
  callers: DirectCaller[] = [];
  private readonly startedAt = performance.now();
  private readonly ending = new AbortController();
  private polledAt = -Infinity;
  /** By a node's address: its counts of errors and sorts at the last poll. */
  private readonly lastCounts = new Map<string, string | undefined>();
  private look: Promise<void> | undefined;
  private nextLookAt = 0;
  private pauseMs = POLL_MS;
  /** When failed calls were seen. */
  private calledAt: number[] = [];
  private canTell = true;
  private nodes: Primary[] | undefined;

  constructor(
    private readonly connection: Connection,
    private readonly watched: Watched,
    private readonly onNotice: (notice: string) => void,
  ) {}

  /** Whether the key has been watched for long enough, and is quiet enough, to end the move. */
  get isQuiet(): boolean {
    const quietAt = Math.max(
      this.startedAt + QUIET_MS,
      (this.calledAt.at(-1) ?? -Infinity) + QUIET_MS_AFTER_A_CALL,
    );
    return !this.canTell || (!this.look && this.polledAt >= quietAt);
  }

  /** Starts a look if one is called for. Resolves to true once failing calls keep coming. It is cheap to call often. */
  async poll(): Promise<boolean> {
    const now = performance.now();
    if (!this.canTell || now - this.polledAt < POLL_MS) return false;
    this.polledAt = now;
    this.calledAt = this.calledAt.filter((at) => now - at <= WINDOW_MS);
    if (this.calledAt.length >= CALLS_THAT_ABORT) return true;
    if (this.look || now < this.nextLookAt) return false;

    await this.lookIfErrorsRose();
    return false;
  }

  stop(): void {
    this.ending.abort();
  }

  /** Starts a look in the background, at the first node whose counts have changed. */
  private async lookIfErrorsRose(): Promise<void> {
    const { connection, lastCounts } = this;
    this.nodes ??= await nodesOf(connection, [this.watched]);
    for (const node of this.nodes) {
      const info = await readInfo(connection, node, 'ERRORSTATS');
      if (!info) {
        this.giveUp('INFO');
        return;
      }
      const errors = await this.countRefusals(node, info);
      const counts = errors && `${errors} ${await this.countSorts(node)}`;
      // Any change counts, not only a rise, since the statistics may have been reset or turned off. A node that gives
      // no counts is looked at regardless.
      const hasChanged = lastCounts.has(node.address) && counts !== lastCounts.get(node.address);
      lastCounts.set(node.address, counts);
      if ((hasChanged || counts === undefined) && !this.look) {
        this.look = this.lookAt(node).finally(() => {
          this.look = undefined;
        });
      }
    }
  }

  /**
   * A text that changes with each WRONGTYPE error. It falls back on the total of all errors where they are not counted
   * by kind: Redis stops doing so past 128 kinds, Valkey may add no new kind, and some services never do.
   */
  private async countRefusals(node: Primary, errors: Info): Promise<string | undefined> {
    if (errors.errorstat_WRONGTYPE !== undefined) return errors.errorstat_WRONGTYPE;
    const kinds = Object.keys(errors).filter((name) => name.startsWith('errorstat_'));
    const hasGivenUp = kinds.some((name) => name.startsWith('errorstat_ERRORSTATS_'));
    if (kinds.length > 0 && !hasGivenUp) return '0';
    return (await readInfo(this.connection, node, 'STATS'))?.total_error_replies;
  }

  /** A text that changes with each SORT, which reads a fence through its patterns without any error. */
  private async countSorts(node: Primary): Promise<string> {
    const calls = await readInfo(this.connection, node, 'COMMANDSTATS');
    return `${calls?.cmdstat_sort} ${calls?.cmdstat_sort_ro}`;
  }

  private async lookAt(node: Primary): Promise<void> {
    const { connection, watched } = this;
    const calls = new DirectCalls(connection, watched);
    const times: number[] = [];
    const onCommand = (seen: SeenCommand): void => {
      const before = calls.seen;
      calls.see(seen);
      if (calls.seen === before) return;
      const now = performance.now();
      const lastAt = times.at(-1) ?? this.calledAt.at(-1) ?? -Infinity;
      if (now - lastAt >= BURST_MS) times.push(now);
    };
    // A look that fails has found nothing, and is no reason to stop the work.
    const limits = { ...LOOK, signal: this.ending.signal };
    const seconds = await monitor(connection, node, limits, onCommand).catch(() => 0);
    if (seconds === undefined) this.giveUp('MONITOR');
    const callers = await calls.callers(true, node).catch(() => []);
    const hasFound = callers.length > 0;
    if (hasFound) {
      this.callers = callers;
      this.calledAt.push(...times);
    }
    // Errors that are not this key's must not keep a monitor running.
    this.pauseMs = hasFound ? POLL_MS : Math.min(2 * this.pauseMs, MAX_PAUSE_MS);
    this.nextLookAt = performance.now() + this.pauseMs;
  }

  private giveUp(blockedCommand: string): void {
    this.canTell = false;
    this.onNotice(
      `The runner cannot tell whether old code still calls the key directly: ${blockedCommand} is blocked.`,
    );
  }
}
