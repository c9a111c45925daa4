import type { Bytes } from '../redis/bytes';
import type { Keyword } from '../redis/command';
import type { Connection } from '../redis/connection';
import { isReplyError, unlessBlocked } from '../redis/failures';
import { slotOf } from '../redis/slots';

export interface Measured {
  readonly name: Bytes;
  readonly type: string;
  /** Null for a string, and for a module's type. */
  readonly elements: number | null;
  /** A string's length, or a collection's memory. Null where MEMORY is blocked. */
  readonly bytes: number | null;
  /** The key's memory, by MEMORY USAGE. Where that is blocked, it is a string's length, and 0 for other types. */
  readonly memory: number;
}

/**
 * The default for MEMORY USAGE's SAMPLES. It makes the size exact for a key within the default limit on elements. A
 * bigger key gets an estimate, but is reported as too big anyway.
 */
export const DEFAULT_SAMPLES = 10_000;
/**
 * About how many elements the MEMORY USAGE commands of one pipeline may sample together. They run back to back on the
 * server, and this many take about a millisecond.
 */
const SAMPLES_PER_PIPELINE = 10_000;

const LENGTH: Partial<Record<string, Keyword>> = {
  string: 'STRLEN',
  list: 'LLEN',
  hash: 'HLEN',
  set: 'SCARD',
  zset: 'ZCARD',
  stream: 'XLEN',
};

/** What is known of a key while it is being measured. */
interface Measuring {
  readonly name: Bytes;
  readonly slot: number;
  /** 'none' if the key is gone, or has changed its type. */
  type: string;
  /** Null for a module's type. */
  length: number | null;
  /** Null where MEMORY is blocked. */
  memory: number | null;
}

function measuredFrom({ name, type, length, memory }: Measuring): Measured {
  const isString = type === 'string';
  const bytes = isString ? length : memory;
  return { name, type, elements: isString ? null : length, bytes, memory: memory ?? bytes ?? 0 };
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
    const keys = await this.readTypes(names);
    await this.readLengths(keys);
    for (const pipeline of this.pipelinesOf(keys)) {
      if (this.isMemoryBlocked) break;
      await this.readMemory(pipeline);
    }
    return keys.filter(({ type }) => type !== 'none').map(measuredFrom);
  }

  private async readTypes(names: Bytes[]): Promise<Measuring[]> {
    const { connection } = this;
    const slots = names.map((name) => (connection.isCluster ? slotOf(name) : 0));
    const types = await Promise.all(
      names.map((name, at) => connection.send<string>(slots[at]!, 'TYPE', [name])),
    );
    return names.map((name, at) => ({
      name,
      slot: slots[at]!,
      type: types[at]!,
      length: null,
      memory: null,
    }));
  }

  private async readLengths(keys: Measuring[]): Promise<void> {
    const readLength = async (key: Measuring): Promise<void> => {
      const command = LENGTH[key.type];
      if (!command) return;
      try {
        key.length = Number(await this.connection.send(key.slot, command, [key.name]));
      } catch (error) {
        if (!isReplyError(error, 'WRONGTYPE')) throw error;
        key.type = 'none';
        key.length = 0;
      }
    };
    await Promise.all(keys.map(readLength));
  }

  /** Divides the keys into pipelines. Each ends with the key that brings its samples up to SAMPLES_PER_PIPELINE. */
  private *pipelinesOf(keys: Measuring[]): Generator<Measuring[]> {
    let pipeline: Measuring[] = [];
    let samples = 0;
    for (const key of keys) {
      pipeline.push(key);
      samples += key.type === 'string' ? 1 : Math.min(key.length ?? this.samples, this.samples);
      if (samples < SAMPLES_PER_PIPELINE) continue;
      yield pipeline;
      pipeline = [];
      samples = 0;
    }
    if (pipeline.length > 0) yield pipeline;
  }

  private async readMemory(keys: Measuring[]): Promise<void> {
    const requests = keys.map(({ slot, name }) =>
      this.connection.send<number | null>(slot, 'MEMORY', ['USAGE', name, 'SAMPLES', this.samples]),
    );
    const replies = await unlessBlocked(Promise.all(requests));
    if (!replies) {
      this.isMemoryBlocked = true;
      return;
    }
    for (const [at, key] of keys.entries()) {
      if (replies[at] === null) key.type = 'none';
      else key.memory = Number(replies[at]);
    }
  }
}
