import { invalidArgument, onlyKnownOptions, wholeNumber } from '../../arguments';
import { KIND_OF, wrongType } from '../../layout/kinds';
import { KeyNames } from '../../layout/names';
import { refuseUnfitServer } from '../../layout/server-fitness';
import { formatCount, sum } from '../../quantities';
import { type Bytes, toName } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import { fanOutOver } from '../../redis/fan-out';
import { printable, quoted } from '../../redis/quoting';
import { defineScript, type Script } from '../../redis/script';
import { checkKeptEnd, type KeptEnd, MAX_LIST_BOUND } from '../../structures/list/bounded-list';
import { addListed, type Effects, type EffectsWith, free, type ListPlan, noEffects, skip } from '../effects';
import { MIGRATION, type Migration, type MigrationContext } from '../migration';
import { checkSelection, selected, type Selection, SELECTION_OPTIONS } from '../selection';

export type BoundListOptions = Selection & {
  max: number;
  /** 'head' for a list that LPUSH fills, 'tail' for RPUSH. There is no default: the other end goes. */
  keep: KeptEnd;
};

const SAMPLE_BYTES = 60;
/** About how many bytes a list takes for an element, beyond the element's own. */
const OVERHEAD_PER_ELEMENT = 3;
const LISTS_AT_ONCE = 4;

/** The most elements that one script moves back, unless the list's bound is higher. */
const RESTORE_BATCH = 1000;

/**
 * The start of the three scripts below. If the key exists and is not a list, the script replies with the name of its
 * kind.
 * KEYS: 1 the list, 2 the list of the elements that were cut, 3 a string with the SHA1 digests of the first and the
 * last element that were kept.
 * ARGV: 1 how many elements to keep, 2 the kept end: 'LEFT' or 'RIGHT'.
 */
const LISTS = `${KIND_OF}
local list, cut, ends, max, kept = KEYS[1], KEYS[2], KEYS[3], tonumber(ARGV[1]), ARGV[2]
local far = kept == 'LEFT' and 'RIGHT' or 'LEFT'
local kind = kindOf(list)
if kind ~= 'list' and kind ~= 'none' then return kind end
local length, deadline = redis.call('LLEN', list), redis.call('PEXPIRETIME', list)
local function keepDeadline()
  if deadline >= 0 then redis.call('PEXPIREAT', list, string.format('%.0f', deadline))
  elseif deadline == -1 then redis.call('PERSIST', list) end
end`;

/**
 * Describes a list.
 * KEYS and ARGV: as for LISTS.
 * Reply: an Inspection, which is the length, a Sample of the first three elements, a Sample of the last three, and 1 if
 * there is a cut already or else 0. The samples are empty if the list is within its bound.
 */
const inspect = defineScript(
  'reads',
  LISTS,
  `local function sample(first, last)
  local elements = length > max and redis.call('LRANGE', list, first, last) or {}
  for i, element in ipairs(elements) do elements[i] = { string.sub(element, 1, ${SAMPLE_BYTES}), #element } end
  return elements
end
return { length, sample(0, 2), sample(-3, -1), redis.call('EXISTS', cut) }`,
);

/**
 * Cuts a list. It is renamed, and its kept end is moved back, so the cost does not depend on its length.
 * KEYS and ARGV: as for LISTS.  Reply: 1 if it cut, or 0 if the list is short or has a cut already.
 */
const cutOff = defineScript(
  'frees',
  LISTS,
  `if length <= max or redis.call('EXISTS', cut) == 1 then return 0 end
redis.call('RENAME', list, cut)
for _ = 1, max do redis.call('LMOVE', cut, list, kept, far) end
keepDeadline()
redis.call('PERSIST', cut)
redis.call('SET', ends, redis.sha1hex(redis.call('LINDEX', list, 0)) .. redis.sha1hex(redis.call('LINDEX', list, -1)))
return 1`,
);

/**
 * Puts the cut elements back. If the live list is short enough, its elements are moved onto the cut ones and the result
 * takes its name, all in one call. Otherwise each call moves one batch of cut elements onto the live list.
 *
 * The cut must not be added to a list that has been deleted or emptied and then filled again. Redis gives a list no
 * identity, so the script infers that case: the list is under its bound, and has neither the first nor the last element
 * that was kept. Pushes cannot have dropped those two, because they drop elements only from a full list.
 *
 * KEYS and ARGV: as for LISTS.
 * Reply: how many elements are left to put back, 'none' if the list is gone, or 'new' if it has been made again.
 */
const restore = defineScript(
  'frees',
  LISTS,
  `if redis.call('EXISTS', cut) == 0 then return 0 end
if length == 0 then return 'none' end
local function hasAnyOf(digests)
  for _, element in ipairs(redis.call('LRANGE', list, 0, -1)) do
    if string.find(digests, redis.sha1hex(element), 1, true) then return true end
  end
end
local digests = redis.call('GET', ends)
if digests and length < max and not hasAnyOf(digests) then return 'new' end
redis.call('DEL', ends)
if length <= math.max(max, ${RESTORE_BATCH}) then
  for _ = 1, length do redis.call('LMOVE', list, cut, far, kept) end
  redis.call('RENAME', cut, list)
  keepDeadline()
else
  for _ = 1, ${RESTORE_BATCH} do redis.call('LMOVE', cut, list, kept, far) end
end
return redis.call('LLEN', cut)`,
);

/** A few elements: the first bytes of each, and its whole size. */
type Sample = [start: Bytes, size: number][];
type Inspection = [length: number, head: Sample, tail: Sample, hasCut: number];

/** A list that is to be cut. */
interface LongList {
  readonly name: Bytes;
  readonly plan: ListPlan;
  /** Its note in the journal: the end that an earlier run kept, '' if `down` has undone that, or null. */
  readonly note: string | null;
}

function show(sample: Sample): string[] {
  return sample.map(([start, size]) => printable(start) + (size > SAMPLE_BYTES ? '...' : ''));
}

/** Where a list's cut elements are kept until cleanup. */
function cutKey(context: MigrationContext, name: Bytes): Bytes {
  return new KeyNames(name).companion(`cut.${context.id}`);
}

/**
 * The key with the digests of a list's first and last kept element, by which `down` recognizes the list. A cut that an
 * earlier release made has no such key.
 */
function endsKey(context: MigrationContext, name: Bytes): Bytes {
  return new KeyNames(name).companion(`kept.${context.id}`);
}

class BoundList implements Migration {
  readonly [MIGRATION] = true;
  readonly kind = 'boundList';
  readonly summary: string;
  readonly isFinalAfterCleanup = true;
  readonly needsMemory = false;

  constructor(readonly options: BoundListOptions) {
    onlyKnownOptions(this.kind, options, [...SELECTION_OPTIONS, 'max', 'keep']);
    const subject = checkSelection(options);
    if (options.max === undefined) {
      throw invalidArgument('max is missing; fill in how many elements to keep.');
    }
    const max = wholeNumber('max', options.max, 1, MAX_LIST_BOUND);
    this.summary = `${subject} to the ${formatCount(max)} elements at the ${checkKeptEnd(options.keep)}`;
  }

  plan(context: MigrationContext): Promise<Effects> {
    return this.forEachLongList(context, () => Promise.resolve());
  }

  async up(context: MigrationContext): Promise<Effects> {
    const effects = await this.forEachLongList(context, (list) => this.cut(context, list));
    return { ...effects, keepsNoCopy: effects.changed === 0 };
  }

  async down(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    for await (const notes of context.journal.pages()) {
      for (const [name, keep] of notes.filter(([, note]) => note !== '')) {
        const obstacle = await this.putBack(context, name, keep as KeptEnd);
        if (obstacle === undefined) {
          effects.changed++;
        } else {
          skip(effects, {
            key: toName(name),
            reason: `it is ${obstacle}; what was cut stays at ${printable(cutKey(context, name))} until cleanup, or the next cut`,
          });
        }
        await context.journal.markUndone(name);
      }
    }
    return { ...effects, keepsNoCopy: effects.skippedCount === 0 };
  }

  async cleanup(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    for await (const notes of context.journal.pages()) {
      await context.checkpoint(null);
      const cuts = notes.map(([name]) => cutKey(context, name));
      await free(context.connection, cuts, effects);
      await fanOutOver(notes, ([name]) => context.connection.call('UNLINK', endsKey(context, name)));
    }
    return effects;
  }

  private async cut(context: MigrationContext, { name, note }: LongList): Promise<void> {
    const { connection, journal, pacer, checkpoint } = context;
    const { max, keep, match } = this.options;
    await pacer.untilDue(max, checkpoint);
    // An empty note means that `down` has run. A cut that it could not put back belongs to a list that is gone, so it
    // makes way for the new one.
    if (note === '') await connection.call('UNLINK', cutKey(context, name));
    const noteAndCut = async (): Promise<void> => {
      if (!note) await journal.set(name, keep);
      await this.run(context, cutOff, name);
    };
    // A cut copies no element, and adds only two keys and a journal note until cleanup. That memory matters only over
    // many lists, so only a pattern waits for room.
    if (match === undefined) await noteAndCut();
    else await pacer.sendWhenItFits({ elements: 3, bytes: name.length }, checkpoint, noteAndCut);
  }

  /** Undoes one cut. If it cannot, it resolves to what the list is instead: 'gone', or 'now a hash' and the like. */
  private async putBack(context: MigrationContext, name: Bytes, keep: KeptEnd): Promise<string | undefined> {
    for (;;) {
      await context.pacer.untilDue(this.options.max, context.checkpoint);
      const reply = await this.run<number | string>(context, restore, name, keep);
      if (reply === 'none') return 'gone';
      if (reply === 'new') return 'a new list, without the elements that were kept';
      const left = Number(reply);
      if (Number.isNaN(left)) return `now a ${reply}`;
      if (left === 0) return undefined;
    }
  }

  private async forEachLongList(
    context: MigrationContext,
    change: (list: LongList) => Promise<void>,
  ): Promise<Effects> {
    const effects: EffectsWith<'lists'> = { ...noEffects(), lists: [] };
    const visit = async (list: LongList): Promise<void> => {
      await refuseUnfitServer(context.connection, { label: quoted(list.name) });
      await change(list);
      context.onKeyChanged(list.name);
      effects.changed++;
      addListed(effects.lists, list.plan);
    };
    for await (const names of selected(context, this.options)) {
      const examined = await fanOutOver(names, (name) => this.examine(context, name, effects));
      const longLists = examined.filter((list) => list !== undefined);
      await fanOutOver(longLists, visit, LISTS_AT_ONCE);
    }
    return effects;
  }

  /**
   * Inspects one list, and resolves to undefined if there is nothing to cut. If the migration names a key that does not
   * exist, that key is added to the skipped ones in `effects`.
   */
  private async examine(
    context: MigrationContext,
    name: Bytes,
    effects: Effects,
  ): Promise<LongList | undefined> {
    const reply = await this.run<Bytes | Inspection>(context, inspect, name);
    if (typeof reply === 'string') {
      if (this.options.match === undefined) throw wrongType(name, reply, 'list');
      return undefined;
    }
    const [length, head, tail, hasCut] = reply;
    if (Number(length) === 0 && this.options.match === undefined) {
      skip(effects, { key: toName(name), reason: 'it does not exist' });
    }
    if (Number(length) <= this.options.max) return undefined;
    const note = await context.journal.get(name);
    // A list that this migration has cut already is left alone, even if it has grown again since that run.
    if (Number(hasCut) === 1 && note !== '') return undefined;
    return { name, note, plan: this.planOf(name, Number(length), head, tail) };
  }

  private planOf(name: Bytes, length: number, head: Sample, tail: Sample): ListPlan {
    const { max, keep } = this.options;
    const sizes = [...head, ...tail].map(([, size]) => Number(size) + OVERHEAD_PER_ELEMENT);
    const bytesEach = sum(sizes) / sizes.length;
    return {
      key: toName(name),
      length,
      keep,
      max,
      cut: length - max,
      head: show(head),
      tail: show(tail),
      bytesNow: Math.round(length * bytesEach),
      bytesAfter: Math.round(max * bytesEach),
    };
  }

  private run<Reply>(
    context: MigrationContext,
    script: Script,
    name: Bytes,
    keep = this.options.keep,
  ): Promise<Reply> {
    const args: Arg[] = [this.options.max, keep === 'head' ? 'LEFT' : 'RIGHT'];
    const keys = [name, cutKey(context, name), endsKey(context, name)];
    return context.connection.run(script, new KeyNames(name).slot, keys, args);
  }
}

/** Cuts live lists down to `max`. What is cut stays recoverable by `down` until cleanup. */
export function boundList(options: BoundListOptions): Migration {
  return new BoundList(options);
}
