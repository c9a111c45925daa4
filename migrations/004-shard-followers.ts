import { shardSet } from 'keyshard';

export default shardSet({ key: 'followers', shards: 8 });
