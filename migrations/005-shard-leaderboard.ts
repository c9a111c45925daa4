import { shardSortedSet } from 'keyshard';

export default shardSortedSet({ key: 'leaderboard', shards: 'auto' });
