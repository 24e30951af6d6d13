

id	
ÿÿÿÿÿÿÿÿÿ'
batch_lookup_rows

keysidz
rows!
row
batch_lookup_rows.values