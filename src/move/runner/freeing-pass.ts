import { carriesFieldTtls } from '../../layout/manifest';
import { CEILING_IF_FREEING, LEAST_SHARE_FOR_A_ROUND } from '../../pacing/health';
import { isEvicting } from '../../pacing/room';
import type { Barrier } from '../../protocol/barrier';
import type { Move } from '../../protocol/move';
import { groupBy } from '../../protocol/routes';
import { sum } from '../../quantities';
import { type Bytes, NO_BYTES } from '../../redis/bytes';
import { allEnded } from '../../redis/fan-out';
import { infoOfPrimaries, owns, primaries, type Primary } from '../../redis/nodes';
import { mayHaveFieldTtls } from '../plan/field-ttls';
import { shareOn } from '../plan/forecast';
import { CopyBuffer } from './copy-buffer';
import { copyBatch, elementsPerRound, MAX_BUFFERED_BYTES } from './copy-pass';
import type { Meter } from './meter';
import type { Pacing } from './pacing';
import { PageReader } from './page-reader';
import { queueFor, WaveWriter } from './wave-writer';

// A pass of a move that frees its source goes in *rounds*: read some elements, copy them, wait for the replicas, and free
// them. Only one round is ever in Redis twice.

/** About what Redis takes for an element, beside its bytes. */
const OVERHEAD_PER_ELEMENT = 80;

/** The elements of a round by their target shards, and their fields by their source shards. */
interface Round {
  readonly toCopy: CopyBuffer;
  readonly toFree: CopyBuffer;
}

/** The source shards of one node. */
interface NodeShare {
  readonly reader: PageReader;
  readonly elements: number;
  elementsRead: number;
}

/** How much of Redis's memory the next round may take. */
async function roomForRound({ key }: Move): Promise<number> {
  const limits = (await infoOfPrimaries(key.connection, 'MEMORY')).map(({ info }) => {
    const maxmemory = Number(info?.maxmemory);
    if (!(maxmemory > 0)) return Infinity;
    const room = maxmemory * CEILING_IF_FREEING - Number(info?.used_memory);
    return Math.max(room / 2, maxmemory * LEAST_SHARE_FOR_A_ROUND);
  });
  return Math.min(...limits);
}

/**
 * Whether a node has a larger share of the move's target than of its source. The move waits for memory only on such
 * nodes.
 */
function gainsFrom({ key, source, target }: Move, node: Primary): boolean {
  return shareOn(node, key, target) > shareOn(node, key, source);
}

/** The node that is furthest behind. All are emptied at one rate, so that none takes in much before it has given any. */
function nextToRead(shares: readonly NodeShare[]): NodeShare | undefined {
  const progressOf = ({ elements, elementsRead }: NodeShare): number => elementsRead / elements;
  const unfinished = shares.filter(({ reader }) => !reader.isDone);
  return unfinished.sort((a, b) => progressOf(a) - progressOf(b))[0];
}

/** Takes the elements out of a move's sources and into its targets, in either direction. */
export class FreeingPass {
  constructor(
    private readonly move: Move,
    private readonly barrier: Barrier,
    private readonly pacing: Pacing,
    private readonly meter: Meter,
  ) {}

  /** Goes over the sources once. They have these `lengths`. */
  async run(lengths: readonly number[]): Promise<void> {
    const { move, barrier, pacing, meter } = this;
    const elements = sum(lengths);
    const shares = await this.sharesOf(lengths);
    // Only reading waits for memory. A round that has begun must end, since that is what makes room.
    const unhindered: Pacing = { ...pacing, need: 'none' };
    const copier = new WaveWriter(unhindered, {
      elements,
      send: (batch) => copyBatch(move, batch),
      onElements: (count) => meter.add(count),
      waitsForRoom: false,
    });
    const freer = new WaveWriter(unhindered, {
      elements,
      send: ({ shard, fields }) => move.free(shard, fields),
      waitsForRoom: false,
    });
    const carry = async ({ toCopy, toFree }: Round): Promise<void> => {
      await barrier.after(() => copier.write(toCopy));
      await freer.write(toFree);
    };

    let full = this.emptyRound();
    let empty = this.emptyRound();
    await this.gather(shares, full);
    while (full.toCopy.elements > 0) {
      await allEnded([carry(full), this.gather(shares, empty)]);
      const carried = full;
      full = empty;
      empty = carried;
    }
  }

  private emptyRound(): Round {
    const { source, target } = this.move;
    return { toCopy: new CopyBuffer(target.shards), toFree: new CopyBuffer(source.shards) };
  }

  private async sharesOf(lengths: readonly number[]): Promise<NodeShare[]> {
    const { move, pacing } = this;
    const { key, type, manifest } = move;
    const terms = {
      lengths,
      isEvicting: await isEvicting(key.connection),
      readsFieldTtls: carriesFieldTtls(manifest) || (await mayHaveFieldTtls(key, type)),
      queue: queueFor(sum(lengths), 'read'),
    };
    const nodes = await primaries(key.connection);
    const nodeOf = (shard: number): unknown => nodes.find((node) => owns(node, move.sourceData(shard).slot));
    const addresses = nodes.filter((node) => gainsFrom(move, node)).map(({ address }) => address);
    const withElements = [...lengths.keys()].filter((shard) => lengths[shard]! > 0);
    return groupBy(withElements, nodeOf).map((shards) => ({
      reader: new PageReader(move, { ...pacing, addresses }, { ...terms, shards }),
      elements: sum(shards.map((shard) => lengths[shard]!)),
      elementsRead: 0,
    }));
  }

  private async gather(shares: readonly NodeShare[], { toCopy, toFree }: Round): Promise<void> {
    const { move, pacing } = this;
    const room = await roomForRound(move);
    // A round's writes run even when memory is full. Only a fresh reading of the servers' health before each round
    // keeps a quick series of rounds from overfilling a node.
    pacing.pacer.lookAgain();
    const most = Math.ceil(Math.min(elementsPerRound(move, pacing.pacer), room / OVERHEAD_PER_ELEMENT));
    const isFull = (): boolean => {
      const { elements, bytes } = toCopy;
      return (
        elements >= most || bytes >= MAX_BUFFERED_BYTES || bytes + elements * OVERHEAD_PER_ELEMENT >= room
      );
    };
    const take = (field: Bytes, value: Bytes, shard: number): void => {
      toCopy.add(move.targetOf(field), field, value);
      toFree.add(shard, field, NO_BYTES);
    };
    for (let share = nextToRead(shares); share && !isFull(); share = nextToRead(shares)) {
      share.elementsRead += await share.reader.next(take, most - toCopy.elements);
    }
  }
}
