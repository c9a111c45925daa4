import { FENCE, FENCE_START_BYTES, fenceStartFor } from '../layout/kinds';
import type { Generation } from '../layout/manifest';
import type { Layout } from '../layout/stored-key';
import { GONE } from '../protocol/gates';
import { staleLayout } from '../protocol/move';
import type { Bytes } from '../redis/bytes';
import { isReplyError } from '../redis/failures';

// A shard that has moved refuses a stale client by its fence. But no fence survives a flush, and a raw DEL of the key
// leaves its shards as they are. So calls also *check*, by a small read, that their key is still there.

/** What a check found. `changed` means the same key in a later layout, or another sharded key at its name. */
export type Verdict = 'current' | 'changed' | 'gone';

export interface Check {
  /** Set by the time that `request` resolves. */
  verdict: Verdict | undefined;
  /** Why the check could not be made. Its verdict is then `changed`. */
  failure?: Error;
  /** Resolves when the check has its verdict. It never rejects. */
  readonly request: Promise<unknown>;
  /** The connection's tick in which it was sent. */
  readonly tick: number;
}

export function fenceStartOf({ stored }: Layout): Bytes {
  return fenceStartFor(stored);
}

function verdictOfGate(mark: Bytes | null): Verdict {
  if (mark === null) return 'changed';
  return mark.startsWith(GONE) ? 'gone' : 'current';
}

/** Sends one check for all the calls of a tick, ahead of the first. */
export class TickChecks {
  private readonly fenceStart: Bytes;
  private lastOfKey: Check | undefined;
  private readonly lastOfGates: Check[] = [];

  constructor(private readonly layout: Layout) {
    this.fenceStart = fenceStartOf(layout);
  }

  /** Reads the start of the key's fence. */
  ofKey(): Check {
    if (this.isOfThisTick(this.lastOfKey)) return this.lastOfKey;
    const { connection, name, names } = this.layout.key;
    const request = connection.send<Bytes>(names.slot, 'GETRANGE', [name, 0, FENCE_START_BYTES - 1]);
    this.lastOfKey = this.checkOf(request, (start) => this.verdictOfFence(start));
    return this.lastOfKey;
  }

  /**
   * The check for a call on one shard. For spread shards on a cluster it reads the shard's gate, since reading the
   * key's fence would bring all the traffic back to one node. Otherwise it is `ofKey`.
   */
  ofShard(home: Generation, shard: number): Check {
    const { key } = this.layout;
    if (!key.connection.isCluster || home.together) return this.ofKey();
    const last = this.lastOfGates[shard];
    if (this.isOfThisTick(last)) return last;
    const { slot, gate } = key.names.shardKeys(home, shard);
    const request = key.connection.send<[Bytes | null]>(slot, 'HMGET', [gate, 'deadline' as Bytes]);
    const check = this.checkOf(request, ([mark]) => verdictOfGate(mark));
    this.lastOfGates[shard] = check;
    return check;
  }

  private verdictOfFence(start: Bytes): Verdict {
    if (start === this.fenceStart) return 'current';
    return start.startsWith(FENCE) ? 'changed' : 'gone';
  }

  /** Whether a check was made in this tick. It has then not left the client yet, so a new call can share it. */
  private isOfThisTick(check: Check | undefined): check is Check {
    return (
      check !== undefined && check.verdict === undefined && check.tick === this.layout.key.connection.ticks
    );
  }

  private checkOf<Reply>(request: Promise<Reply>, judge: (reply: Reply) => Verdict): Check {
    const noteReply = (reply: Reply): void => {
      check.verdict = judge(reply);
    };
    const noteFailure = (error: Error): void => {
      const isPlainKey: boolean = isReplyError(error, 'WRONGTYPE');
      check.verdict = isPlainKey ? 'gone' : 'changed';
      if (!isPlainKey) check.failure = error;
    };
    const check: Check = {
      verdict: undefined,
      tick: this.layout.key.connection.ticks,
      request: request.then(noteReply, noteFailure),
    };
    return check;
  }
}

/** Throws a refusal unless the check found the layout current. */
export function assertPassed({ verdict, failure }: Check): void {
  if (verdict !== 'current') throw failure ?? staleLayout();
}

/** Rejects with a refusal unless the key still has this layout. */
export async function assertCurrent(layout: Layout): Promise<void> {
  const check = new TickChecks(layout).ofKey();
  await check.request;
  assertPassed(check);
}
