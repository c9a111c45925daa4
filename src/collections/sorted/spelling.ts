import { inBatchesByCount } from '../../redis/batches';
import type { Bytes } from '../../redis/bytes';
import { fanOutOver } from '../../redis/fan-out';
import { slotOf } from '../../redis/slots';
import type { Collection } from '../collection';
import type { Element } from '../placement';
import { scoreText } from './scores';
import { spellScores } from './scripts';

/** Scores that every server spells alike: short integers, and the infinities. */
const HAS_ONE_SPELLING = /^-?(\d{1,15}|inf)$/;
const BATCHES_IN_FLIGHT = 4;

/** Puts the server's own spelling in place of each score that has more than one. */
export async function spellAsServer({ connection, name }: Collection, elements: Element[]): Promise<void> {
  const respell = async (batch: Element[]): Promise<void> => {
    const given = batch.map(([, score]) => score);
    const scores = await connection.run<(Bytes | number)[]>(spellScores, slotOf(name), [name], given);
    for (const [at, element] of batch.entries()) element[1] = scoreText(scores[at]!);
  };
  const unsure = elements.filter(([, score]) => !HAS_ONE_SPELLING.test(score));
  await fanOutOver(inBatchesByCount(unsure), respell, BATCHES_IN_FLIGHT);
}
