import type { KeyPattern } from '../layout/key-pattern';
import { BatchSizer } from '../pacing/batch-sizer';
import type { Checkpoint, Pacer } from '../pacing/pacer';
import type { Bytes } from '../redis/bytes';
import type { Arg, Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { isReplyError, unlessBlocked } from '../redis/failures';
import type { KeyspaceWalk } from '../redis/keyspace';
import type { Primary } from '../redis/nodes';
import { slotOf } from '../redis/slots';

export interface Measured {
  readonly name: Bytes;
  readonly type: string;
  /** Null for a string, and for a module's type. */
  readonly elements: number | null;
  /** A string's length, or a collection's memory. Null where MEMORY is blocked. */
  readonly bytes: number | null;
  /** What the key takes in all. */
  readonly memory: number;
}

/** Exact up to the default element limit; a bigger key is over that limit whatever its size. */
export const DEFAULT_SAMPLES = 10_000;
/** Commands in one pipeline run back to back, so their sampling has a budget: about a millisecond. */
const SAMPLES_PER_PIPELINE = 10_000;

const LENGTH: Partial<Record<string, Keyword>> = {
  string: 'STRLEN',
  list: 'LLEN',
  hash: 'HLEN',
  set: 'SCARD',
  zset: 'ZCARD',
  stream: 'XLEN',
};

export interface Walk {
  readonly connection: Connection;
  readonly keyspace: KeyspaceWalk;
  readonly pattern?: KeyPattern;
  readonly pacer: Pacer;
  readonly checkpoint: Checkpoint;
}

/** Pages of one node's key names, as fast as the pacer allows. */
export async function* pacedNames(
  { keyspace, pattern, pacer, checkpoint }: Walk,
  node: Primary,
): AsyncGenerator<Bytes[]> {
  const [pages, sizer] = [keyspace.pagesOf(node), new BatchSizer(0, 'read')];
  for (;;) {
    const page = await pacer.timed(
      sizer,
      () => pages.next(),
      () => 0,
      checkpoint,
    );
    if (page.done) return;
    await pacer.turn(page.value.length, checkpoint);
    yield pattern ? page.value.filter((name) => pattern.matches(name)) : page.value;
  }
}

/** Measures keys without reading their contents. */
export class Measurer {
  isMemoryBlocked = false;

  constructor(
    private readonly connection: Connection,
    private readonly samples: number,
  ) {}

  /** Leaves out keys that vanish or change type meanwhile. */
  async measure(names: Bytes[]): Promise<Measured[]> {
    const slots = names.map((name) => (this.connection.isCluster ? slotOf(name) : 0));
    const send = <Reply>(at: number, command: Keyword, args: Arg[]): Promise<Reply> =>
      this.connection.send<Reply>(slots[at]!, command, args);
    const types = await Promise.all(names.map((name, at) => send<string>(at, 'TYPE', [name])));
    const changed = (at: number) => (error: unknown) => {
      if (!isReplyError(error, 'WRONGTYPE')) throw error;
      types[at] = 'none';
      return 0;
    };
    const lengths = await Promise.all(
      names.map((name, at) => {
        const command = LENGTH[types[at]!];
        return command ? send<number>(at, command, [name]).catch(changed(at)) : Promise.resolve(null);
      }),
    );

    const memory: (number | null)[] = [];
    while (memory.length < names.length && !this.isMemoryBlocked) {
      const pipeline: Promise<number | null>[] = [];
      for (let at = memory.length, budget = SAMPLES_PER_PIPELINE; at < names.length && budget > 0; at++) {
        budget -= types[at] === 'string' ? 1 : Math.min(Number(lengths[at] ?? this.samples), this.samples);
        pipeline.push(send(at, 'MEMORY', ['USAGE', names[at]!, 'SAMPLES', this.samples]));
      }
      const replies = await unlessBlocked(Promise.all(pipeline));
      if (replies) memory.push(...replies);
      else this.isMemoryBlocked = true;
    }

    const measured: Measured[] = [];
    for (const [at, name] of names.entries()) {
      const [type, length] = [types[at]!, lengths[at] === null ? null : Number(lengths[at])];
      if (type === 'none' || memory[at] === null) continue;
      const used = memory[at] === undefined ? null : Number(memory[at]);
      const bytes = type === 'string' ? length : used;
      measured.push({
        name,
        type,
        elements: type === 'string' ? null : length,
        bytes,
        memory: used ?? bytes ?? 0,
      });
    }
    return measured;
  }
}
