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
import {
  addListed,
  type Effects,
  type EffectsWith,
  free,
  type ListPlan,
  MIGRATION,
  type Migration,
  type MigrationContext,
  noEffects,
  skip,
} from '../migration';
import { checkSelection, selected, type Selection, SELECTION_OPTIONS } from '../selection';

export type BoundListOptions = Selection & {
  max: number;
  /** 'head' for a list that LPUSH fills, 'tail' for RPUSH. There is no default: the other end goes. */
  keep: KeptEnd;
};

const SAMPLE_BYTES = 60;
const LISTS_AT_ONCE = 4;

/** KEYS: the list, the elements that were cut.  ARGV: max, the kept end as 'LEFT' or 'RIGHT'. */
const LISTS = `${KIND_OF}
local list, cut, max, kept = KEYS[1], KEYS[2], tonumber(ARGV[1]), ARGV[2]
local far = kept == 'LEFT' and 'RIGHT' or 'LEFT'
local kind = kindOf(list)
if kind ~= 'list' and kind ~= 'none' then return kind end
local length, deadline = redis.call('LLEN', list), redis.call('PEXPIRETIME', list)
local function keepDeadline()
  if deadline >= 0 then redis.call('PEXPIREAT', list, string.format('%.0f', deadline))
  elseif deadline == -1 then redis.call('PERSIST', list) end
end`;

/** Reply: another type's name, or the length and the first and last three elements, shortened, with their sizes; 1 if a cut exists. */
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

/** The long list is renamed and its kept end moved back, so the cost does not depend on its length. */
const cutOff = defineScript(
  'frees',
  LISTS,
  `if length <= max or redis.call('EXISTS', cut) == 1 then return 0 end
redis.call('RENAME', list, cut)
for _ = 1, max do redis.call('LMOVE', cut, list, kept, far) end
keepDeadline()
redis.call('PERSIST', cut)
return 1`,
);

/** In one step if the list is still short, otherwise in batches.  Reply: how many elements are left to restore. */
const restore = defineScript(
  'frees',
  LISTS,
  `if redis.call('EXISTS', cut) == 0 then return 0 end
if length == 0 then return 'none' end
if length <= math.max(max, 1000) then
  for _ = 1, length do redis.call('LMOVE', list, cut, far, kept) end
  redis.call('RENAME', cut, list)
  keepDeadline()
else
  for _ = 1, 1000 do redis.call('LMOVE', cut, list, kept, far) end
end
return redis.call('LLEN', cut)`,
);

type Sample = [start: Bytes, size: number][];

function cutKey(context: MigrationContext, name: Bytes): Bytes {
  return new KeyNames(name).companion(`cut.${context.id}`);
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

  up(context: MigrationContext): Promise<Effects> {
    return this.forEachLongList(context, async (name) => {
      await context.pacer.turn(this.options.max, context.checkpoint);
      // What `down` could not put back belonged to a list that is gone.
      if ((await context.journal.get(name)) === '') {
        await context.connection.call('UNLINK', cutKey(context, name));
      }
      const cut = async (): Promise<void> => {
        await context.journal.note(name, this.options.keep);
        await this.run(context, cutOff, name);
      };
      // A cut copies no element. It takes a key and a note until cleanup, which only add up over many lists.
      if (this.options.match === undefined) await cut();
      else await context.pacer.withRoom({ elements: 2, bytes: name.length }, context.checkpoint, cut);
    });
  }

  async down(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    for await (const notes of context.journal.pages()) {
      for (const [name, keep] of notes.filter(([, note]) => note !== '')) {
        let left: number | string;
        do {
          await context.pacer.turn(this.options.max, context.checkpoint);
          left = await this.run<number | string>(context, restore, name, keep as KeptEnd);
        } while (Number(left) > 0);
        if (Number.isNaN(Number(left))) {
          skip(effects, {
            key: toName(name),
            reason: `it is ${left === 'none' ? 'gone' : `now a ${left}`}; what was cut stays at ${printable(cutKey(context, name))} until cleanup, or the next cut`,
          });
        } else effects.changed++;
        await context.journal.markUndone(name);
      }
    }
    return effects;
  }

  async cleanup(context: MigrationContext): Promise<Effects> {
    const effects = noEffects();
    for await (const notes of context.journal.pages()) {
      await context.checkpoint(null);
      await free(
        context,
        notes.map(([name]) => cutKey(context, name)),
        effects,
      );
    }
    return effects;
  }

  private async forEachLongList(
    context: MigrationContext,
    change: (name: Bytes) => Promise<void>,
  ): Promise<Effects> {
    const effects: EffectsWith<'lists'> = { ...noEffects(), lists: [] };
    for await (const names of selected(context, this.options)) {
      const plans = await fanOutOver(names, (name) => this.planList(context, name));
      const visit = async (index: number): Promise<void> => {
        await refuseUnfitServer(context.connection, { label: quoted(names[index]!) });
        await change(names[index]!);
        context.onKeyChanged(names[index]!);
        effects.changed++;
        addListed(effects.lists, plans[index]!);
      };
      await fanOutOver(
        [...plans.keys()].filter((index) => plans[index]),
        visit,
        LISTS_AT_ONCE,
      );
    }
    return effects;
  }

  private async planList(context: MigrationContext, name: Bytes): Promise<ListPlan | undefined> {
    const { max, keep, match } = this.options;
    const reply = await this.run<Bytes | [number, Sample, Sample, number]>(context, inspect, name);
    if (typeof reply === 'string' && match === undefined) throw wrongType(name, reply, 'list');
    if (typeof reply === 'string' || reply[0] <= max) return undefined;
    if (Number(reply[3]) && (await context.journal.get(name)) !== '') return undefined;

    const [length, head, tail] = [Number(reply[0]), reply[1], reply[2]];
    const show = (sample: Sample): string[] =>
      sample.map(([start, size]) => printable(start) + (size > SAMPLE_BYTES ? '...' : ''));
    const bytesEach =
      sum([...head, ...tail].map(([, size]) => Number(size) + 3)) / (head.length + tail.length);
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
    return context.connection.run(script, new KeyNames(name).slot, [name, cutKey(context, name)], args);
  }
}

/** Cuts live lists down to `max`. What is cut stays recoverable by `down` until cleanup. */
export function boundList(options: BoundListOptions): Migration {
  return new BoundList(options);
}
